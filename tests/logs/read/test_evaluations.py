"""Stable-Baselines3's `evaluations.npz`. `test_sb3.py` reads one that it really wrote."""

import os

import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxroll import logs, plot
from jaxroll._cli import main

ARRAYS = {"timesteps": [100, 200], "results": [[1.0, 3], [5, 9]], "ep_lengths": [[2, 4], [6, 7]]}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_each_evaluation_is_a_row(tmp_path, save):
    save(tmp_path / "evaluations.npz", **ARRAYS, successes=[[False, False], [True, False]])
    assert logs.load_progress(tmp_path).to_dict("list") == {
        "time/total_timesteps": [100, 200],
        "eval/mean_reward": [2, 7],
        "eval/mean_ep_length": [3, 6.5],
        "eval/success_rate": [0, 0.5],
    }


def test_seeds_are_drawn_and_summarized(tmp_path, capsys):
    for seed in range(2):
        (tmp_path / str(seed)).mkdir()
        results = np.add(ARRAYS["results"], 10 * seed)
        np.savez(tmp_path / f"{seed}/evaluations.npz", **ARRAYS | {"results": results})
    (line,) = plot.learning_curve(tmp_path, ax=Figure().subplots()).lines
    assert line.get_xydata().tolist() == [[100, 7], [200, 12]]
    assert main(["summary", str(tmp_path)]) == 0
    lines = capsys.readouterr().out.splitlines()[1:]
    assert [line.split()[1:4] for line in lines] == [["2", "200", "7"], ["2", "200", "17"]]


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.savez(tmp_path / "evaluations.npz", **ARRAYS | {"results": np.array([Trap(), Trap()])})
    with pytest.raises(ValueError, match="'results' is not a plain array"):
        logs.load_progress(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"weights": [1]}, r"no 'results', only \['weights'\]"),
        (ARRAYS | {"results": [[1, 2]]}, r"not numbers of shape \[2, episodes\]"),
        (ARRAYS | {"results": [["a"], ["b"]]}, "not numbers"),
        (ARRAYS | {"timesteps": 5}, r"shape \[evaluations\]"),
    ],
)
def test_other_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "evaluations.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        logs.load_progress(tmp_path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_file_is_never_misread(tmp_path, save):
    file = tmp_path / "evaluations.npz"
    save(file, **ARRAYS)
    data = file.read_bytes()
    refused = 0
    cut = (data[:i] for i in range(0, len(data), 50))
    flipped = (data[:i] + bytes([data[i] ^ 0x41]) + data[i + 1 :] for i in range(len(data)))
    for damaged in (*cut, *flipped):
        file.write_bytes(damaged)
        try:
            assert logs.load_progress(file)["eval/mean_reward"].tolist() == [2, 7]
        except ValueError as error:
            assert str(file) in str(error)
            refused += 1
    assert refused > len(data) // 2


def test_an_array_past_the_limit_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxroll.logs._read._evaluations._MAX_BYTES", 10_000)
    np.savez_compressed(tmp_path / "evaluations.npz", **ARRAYS | {"results": np.zeros((2, 9999))})
    with pytest.raises(ValueError, match="the limit is 10,000"):
        logs.load_progress(tmp_path)
