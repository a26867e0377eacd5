import csv
import json
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxroll import Transition, logs, monitor


def read_plainly(path):
    with path.open(newline="", encoding="utf-8") as file:
        return json.loads(file.readline()[1:]), list(csv.DictReader(file))


def test_format(tmp_path, records_of):
    info = {"won": np.array([True, False]), "t": np.array([7, 8], np.int32)}
    before = time.time()
    with logs.MonitorWriter(tmp_path, env_id='Toy, "v0"', constants={"lr": 0.1}) as writer:
        writer.write(records_of([0.1, -3.0], info))
        header, rows = read_plainly(tmp_path / "monitor.csv")  # Before closing.
    assert header["env_id"] == 'Toy, "v0"'
    assert before <= header["t_start"] <= time.time()
    assert ",".join(rows[0]) == "r,l,t,info/t,won,lr,step,env,truncated,complete"
    assert float(rows[0].pop("t")) < float(rows[1].pop("t"))
    assert [",".join(row.values()) for row in rows] == [
        "0.1,1,7,True,0.1,1,0,False,True",
        "-3.0,1,8,False,0.1,2,0,False,True",
    ]


@pytest.mark.parametrize(
    ("path", "num_runs", "names"),
    [
        ("", None, ["monitor.csv"]),
        ("new/", None, ["new/monitor.csv"]),
        ("new/ppo", None, ["new/ppo.monitor.csv"]),
        ("my_monitor.csv", None, ["my_monitor.csv"]),
        ("monitor.csv", 2, ["0.monitor.csv", "1.monitor.csv"]),
        ("ppo.monitor.csv", 1, ["ppo.0.monitor.csv"]),
    ],
)
def test_paths(tmp_path, path, num_runs, names):
    logs.MonitorWriter(f"{tmp_path}/{path}", num_runs=num_runs).close()
    assert sorted(tmp_path.rglob("*.*")) == [tmp_path / name for name in names]


def test_agents_returns_are_all_kept(tmp_path, records_of):
    records = records_of([[1.0, 2.0], [3.0, 5.0]])
    with logs.MonitorWriter(tmp_path) as writer:
        writer.write(records)
    for frame in (logs.load_results(tmp_path), logs.to_dataframe(records)):
        assert frame[["r", "r/0", "r/1"]].to_numpy().tolist() == [[3, 1, 2], [8, 3, 5]]


def test_seeds_get_a_file_each(tmp_path, records_of):
    records = jax.vmap(records_of)(jnp.array([[1.0, 2.0], [3.0, 4.0]]))
    with logs.MonitorWriter(tmp_path, num_runs=2, constants={"lam": [0.9, 1.0]}) as writer:
        writer.write(records)
    for run, lam, returns in [(0, "0.9", ["1.0", "2.0"]), (1, "1.0", ["3.0", "4.0"])]:
        _, rows = read_plainly(tmp_path / f"{run}.monitor.csv")
        assert [(row["r"], row["lam"]) for row in rows] == [(r, lam) for r in returns]
    assert logs.to_dataframe(records, run_axis=0)["run"].tolist() == [0, 0, 1, 1]
    with logs.MonitorWriter(tmp_path / "a") as writer, pytest.raises(ValueError, match="num_runs"):
        writer.write(records)
    with logs.MonitorWriter(tmp_path / "b", num_runs=3) as w, pytest.raises(ValueError, match="3"):
        w.write(records)


def test_scan_around_vmap(tmp_path):
    def body(mon, reward):
        return monitor.drain(monitor.add(mon, Transition(0.0, 0, reward, True, False, 0.0)))

    mons = jax.vmap(lambda _: monitor.init(capacity=4))(jnp.arange(2))
    _, records = jax.lax.scan(jax.vmap(body), mons, jnp.array([[1, 2], [3, 4]], "float32"))
    with logs.MonitorWriter(tmp_path, num_runs=2) as writer:
        with pytest.raises(ValueError, match="run_axis"):
            writer.write(records)
        writer.write(records, run_axis=1)
    assert [run["r"].tolist() for run in logs.load_runs(tmp_path).values()] == [[1, 3], [2, 4]]


def test_appending_repairs_the_tail_and_keeps_time_rising(tmp_path, records_of):
    path = tmp_path / "monitor.csv"
    future = time.time() + 1e4
    path.write_bytes(b'#{"t_start": %f}\nr,l,t,old\r\n5.0,3,99.5,"a\nb"\r\n12.5,3' % future)
    with pytest.warns(UserWarning, match="line 5"), logs.MonitorWriter(path, append=True) as writer:
        writer.write(records_of([1.0, 2.0]))
    _, rows = read_plainly(path)
    assert [(row["r"], row["old"]) for row in rows] == [("5.0", "a\nb"), ("1.0", ""), ("2.0", "")]
    assert logs.load_results(path, strict=True)["r"].tolist() == [5, 1, 2]
    assert (tmp_path / "monitor.csv.set-aside").read_text() == "12.5,3\n"


@pytest.mark.filterwarnings("ignore:.*no line end")
@pytest.mark.parametrize("start", ["", '#{"t_st', '#{"t_start": 1}\n', '#{"t_start": 1}\nr,'])
def test_appending_to_a_log_killed_at_birth(tmp_path, records_of, start):
    (tmp_path / "monitor.csv").write_text(start)
    with logs.MonitorWriter(tmp_path) as writer:
        writer.write(records_of([1.0, 2.0]))
    assert logs.load_results(tmp_path, strict=True)["r"].tolist() == [1, 2]


@pytest.mark.parametrize(
    "content", ["my notes", '#{"t_start": 1}\nr;l;t\n1;2', '#{"t_start": 1, "env_id": "B"}\n']
)
def test_foreign_files_are_left_alone(tmp_path, content):
    (tmp_path / "monitor.csv").write_text(content)
    with pytest.raises(ValueError, match="Cannot append"):
        logs.MonitorWriter(tmp_path, env_id="A")
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


def test_one_writer_at_a_time(tmp_path, records_of):
    with logs.MonitorWriter(tmp_path) as writer:
        for _ in range(2):  # The first write replaces the file, to add columns.
            with pytest.raises(FileExistsError, match="another writer"):
                logs.MonitorWriter(tmp_path, append=True)
            writer.write(records_of([1.0, 2.0]))
    with pytest.raises(ValueError, match="closed"):
        writer.write(records_of([1.0, 2.0]))
    assert len(logs.load_results(tmp_path)) == 4


def test_rewind_sets_rows_aside(tmp_path, records_of):
    with logs.MonitorWriter(tmp_path) as writer:
        writer.write(records_of([1.0, 2.0]))
        position = json.loads(json.dumps(writer.position))
        writer.write(records_of([3.0, 4.0], {"late": np.ones(2, np.float32)}))
    with logs.MonitorWriter(tmp_path, append=True) as writer:
        for wrong in ({"monitor.csv": 5}, {"other.csv": 0}):
            with pytest.raises(ValueError, match=r"monitor\.csv"):
                writer.rewind(wrong)
        writer.rewind(position)
        assert writer.position == position
        writer.write(records_of([5.0, 6.0]))
    assert logs.load_results(tmp_path, strict=True)["r"].tolist() == [1, 2, 5, 6]
    aside = (tmp_path / "monitor.csv.set-aside").read_text().splitlines()
    assert [line[:3] for line in aside] == ["3.0", "4.0"]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.floats(width=32, allow_subnormal=False), min_size=2, max_size=2))
def test_returns_come_back_exactly(tmp_path_factory, records_of, returns):
    folder = tmp_path_factory.mktemp("log")
    with logs.MonitorWriter(folder) as writer:
        writer.write(records_of(returns))
    read = logs.load_results(folder, strict=True)["r"].to_numpy().astype(np.float32)
    np.testing.assert_array_equal(read, np.array(returns, np.float32))


KILLED = """
import os, signal, sys
from jaxroll import Transition, logs, monitor
mon = monitor.add(monitor.init(), Transition(0.0, 0, 2.5, True, False, 0.0))
writer = logs.MonitorWriter(sys.argv[1])
writer.write(monitor.drain(mon)[1])
logger = logs.Logger(sys.argv[1], outputs=["csv"])
logger.log({"early": 1}, 0)
os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
logger.log({"late": 2}, 1)
"""


@pytest.mark.slow
def test_a_kill_loses_no_written_row(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == -signal.SIGKILL
    assert logs.load_results(tmp_path, strict=True)["r"].tolist() == [2.5]
    with logs.Logger(tmp_path, outputs=["csv"], append=True) as logger:
        logger.log({"late": 3}, 2)
    assert (tmp_path / "progress.csv").read_text() == "step,early,late\n0,1,\n2,,3\n"
