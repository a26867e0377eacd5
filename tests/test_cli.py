import os
import subprocess
import sys

import pytest

from jaxroll._cli import main


@pytest.fixture
def folder(tmp_path):
    for seed, rows in enumerate(["9,10,1\n2,20,2\n4,30,3\n", "1,5,1\n1,55,2\n"]):
        (tmp_path / f"seed{seed}").mkdir()
        (tmp_path / f"seed{seed}/monitor.csv").write_text('#{"t_start": 0}\nr,l,t\n' + rows)
    return tmp_path


def test_summary_needs_no_jax_backend(folder):
    command = [sys.executable, "-m", "jaxroll", "summary", folder, "--last", "2"]
    env = os.environ | {"JAX_PLATFORMS": "no_such_backend"}
    lines = subprocess.check_output(command, env=env, text=True).splitlines()
    assert [line.split() for line in lines[1:]] == [
        [str(folder / "seed0"), "3", "60", "3", "3", "1", "9", "25"],
        [str(folder / "seed1"), "2", "60", "2", "1", "0", "1", "30"],
    ]


def test_plot_draws_a_curve_for_each_folder(folder):
    out = folder / "new" / "curve.svg"
    assert main(["plot", str(folder), str(folder / "seed0"), "-o", str(out), "--x", "time"]) == 0
    for text in ("(2 seeds)", "seed0", "wall time"):
        assert text in out.read_text()


def test_faults_are_messages(folder, capsys):
    with (folder / "seed0/monitor.csv").open("a") as file:
        file.write("12.5,3")
    for args, status, message in [
        (["summary", folder], 0, "line 6"),
        (["summary", folder, "--strict"], 1, "line 6"),
        (["plot", folder / "missing"], 1, "does not exist"),
        (["plot", folder / "seed1", "--y", "score"], 1, "no column 'score'"),
    ]:
        assert main(list(map(str, args))) == status
        assert message in capsys.readouterr().err


def test_episodes_that_were_cut_off_are_pointed_out(tmp_path, capsys):
    rows = "r,l,t,complete\n1,1,1,True\n2,2,2,False\n"
    (tmp_path / "monitor.csv").write_text('#{"t_start": 0}\n' + rows)
    for command in (["summary"], ["plot", "-o", str(tmp_path / "lr0.001")]):
        assert main([*command, str(tmp_path)]) == 0
        assert "1 episode(s) that were cut off" in capsys.readouterr().err
    assert (tmp_path / "lr0.001.png").exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["summary", "~no-such-user/runs"], "home folder"),
        (["summary", "damaged", "--strict"], "line 4"),
        (["summary", "nested"], "list"),
        (["plot", "endless"], "no finite value"),
        (["plot", "seed0", "-o", "seed0/monitor.csv/x.png"], "monitor.csv"),
        (["plot", "seed0", "-o", "scheme://store/x.png"], "is a URL"),
    ],
)
def test_bad_input_gets_one_line(folder, monkeypatch, capsys, args, message):
    for name, rows in [
        ("damaged/monitor.csv", "r,l,t\nx\ny\n"),
        ("endless/monitor.csv", "r,l,t,step\n1,1,1,1\n1,1,2,inf\n"),
        ("nested/monitor.json", '{"r": 1, "l": 1, "t": 1, "run": [1]}\n'),
    ]:
        (folder / name).parent.mkdir()
        (folder / name).write_text('#{"t_start": 0}\n' + rows)
    monkeypatch.chdir(folder)
    assert main(args) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line
