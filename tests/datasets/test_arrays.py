"""D4RL and OGBench from dicts and .npz files, which need only NumPy."""

import itertools
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxroll import Transition, datasets
from tests.datasets.support import (
    ENDS,
    EPISODES,
    as_list,
    d4rl,
    episode,
    ogbench_rows,
    recordings,
    share_of_joined_windows,
    whole,
    without_final_observations,
)


def qlearning(episodes):
    """Pairs each row with the next, and leaves out time limits and the last row, as D4RL does."""
    rows = [step for steps in episodes for step in steps]
    pairs = [a._replace(next_obs=b.obs) for a, b in itertools.pairwise(rows)]
    return d4rl([[step for step in pairs if not step.truncated]], "timeouts")


@given(recordings())
def test_stored_successors_are_all_kept(episodes):
    assert as_list(datasets.from_d4rl(d4rl(episodes))) == whole(episodes)


@given(recordings(ENDS[:2]))
def test_time_limits_are_found_from_stored_successors(episodes):
    assert as_list(datasets.from_d4rl(d4rl(episodes, "timeouts"))) == whole(episodes)


@given(recordings(), st.booleans())
def test_steps_with_no_successor_are_dropped(episodes, keep):
    steps = datasets.from_d4rl(d4rl(episodes, "next_observations"), keep_terminated=keep)
    assert as_list(steps) == without_final_observations(episodes, keep)


@given(recordings(ENDS[:2]), st.booleans())
def test_a_qlearning_dataset_gives_what_its_file_would(episodes, keep):
    # The first end shows that the observations were shifted.
    episodes = [episode(8, 2, True, False), episode(9, 2, False, True), *episodes]
    if episodes[-1][-1].terminated:  # D4RL leaves out the last row, whatever it holds
        episodes.append(episode(10, 1, False, False))
    steps = datasets.from_d4rl(qlearning(episodes), keep_terminated=keep)
    assert as_list(steps) == without_final_observations(episodes, keep)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=8), st.booleans())
def test_an_old_file_is_split_by_counting(lengths, keep):
    episodes = [episode(i, min(n, 4), n <= 4, n >= 4) for i, n in enumerate(lengths)]
    arrays = d4rl(episodes, "timeouts", "next_observations")
    with pytest.raises(ValueError, match="max_steps"):
        datasets.from_d4rl(arrays)
    steps = as_list(datasets.from_d4rl(arrays, max_steps=4, keep_terminated=keep))
    wanted = without_final_observations(episodes, keep)
    assert steps == [s._replace(truncated=s.truncated and not s.terminated) for s in wanted]


def test_no_window_joins_episodes():
    arrays = qlearning([episode(i, 3 + i, i % 2 == 1, i % 2 == 0) for i in range(6)])
    names = "observations", "actions", "rewards", "terminals"
    naive = Transition(
        *map(arrays.get, names), arrays["terminals"] & False, arrays["next_observations"]
    )
    assert share_of_joined_windows(naive) > 0.1
    assert share_of_joined_windows(datasets.from_d4rl(arrays, keep_terminated=True)) == 0


@pytest.mark.parametrize(
    "arrays", [d4rl(EPISODES, "next_observations"), qlearning(EPISODES[:2] * 2)]
)
def test_dropping_a_terminated_step_is_not_silent(arrays):
    with pytest.warns(UserWarning, match=r"Dropped \d terminated.*keep_terminated=True") as caught:
        assert not datasets.from_d4rl(arrays).terminated.any()
    assert caught[0].filename == __file__


def test_successors_stored_after_a_reset_are_noticed():
    arrays = d4rl(EPISODES)
    arrays["next_observations"] = np.roll(arrays["observations"], -1)
    with pytest.warns(UserWarning, match="all 4 episode ends"):
        datasets.from_d4rl(arrays)


def test_neither_nan_nor_rounding_is_a_gap():
    seen = np.array([[0.1, np.nan], [0.2, np.nan], [0.3, 1], [0.4, np.nan]])
    arrays = d4rl([episode(1, 3, False, False)], "timeouts")
    arrays |= {"observations": seen[:-1].astype(np.float32), "next_observations": seen[1:]}
    assert datasets.from_d4rl(arrays).truncated.tolist() == [False, False, True]
    arrays["next_observations"][0, 1] = 0
    assert datasets.from_d4rl(arrays).truncated.tolist() == [True, False, True]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f8", "i8", ">i4", "u2"])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_flags_and_rewards_of_any_dtype_and_as_columns(dtype, shape):
    episodes = [[s._replace(reward=s.obs) for s in steps] for steps in EPISODES]
    arrays = d4rl(episodes)
    for name in ("rewards", "terminals", "timeouts"):
        arrays[name] = arrays[name].astype(dtype).reshape(shape)
    steps = datasets.from_d4rl(arrays)
    assert as_list(steps) == whole(episodes)
    assert steps.reward.dtype == np.dtype(dtype.lstrip(">"))


@pytest.mark.parametrize("nested", [False, True])
def test_infos_are_chosen_and_metadata_is_left(nested):
    arrays = d4rl(EPISODES, "next_observations")
    goal = -arrays["observations"]
    arrays |= {"infos": {"goal": goal}} if nested else {"infos/goal": goal}
    arrays |= {"metadata/algorithm": "SAC", "metadata/policy/weight": np.ones((2, 2))}
    assert datasets.from_d4rl(arrays, keep_terminated=True).info is None
    steps = datasets.from_d4rl(arrays, keep_terminated=True, info_keys=["goal"])
    assert steps.info["goal"].tolist() == (-steps.obs).tolist()
    with pytest.raises(ValueError, match=r"goals'. Did you mean .*goal'"):
        datasets.from_d4rl(arrays, info_keys=["goals"])
    with pytest.raises(TypeError, match=r"write \('goal',\)"):
        datasets.from_d4rl(arrays, info_keys="goal")


@pytest.mark.parametrize("without", [(), ("next_observations",), ("timeouts",)])
def test_the_given_arrays_are_not_changed_and_may_be_empty(without):
    arrays = d4rl(EPISODES, *without)
    for x in arrays.values():
        x.flags.writeable = False
    datasets.from_d4rl(arrays, keep_terminated=True)
    assert as_list(datasets.from_d4rl(d4rl([], *without))) == []


def test_images_are_copied_only_for_the_result():
    frames = np.arange(2001, dtype=np.uint8)[:, None, None] + np.zeros((1, 100, 100), np.uint8)
    arrays = d4rl([episode(1, 2000, False, True)], "next_observations")
    arrays["observations"] = frames[:-1]
    for more, copies in [({}, 2), ({"next_observations": frames[1:]}, 0)]:
        tracemalloc.start()
        steps = datasets.from_d4rl(arrays | more)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < (copies + 0.4) * frames.nbytes
        assert steps.truncated.sum() == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": None, "action": np.zeros(17)}, "no 'actions'. Did you mean 'action'"),
        ({"rewards": np.zeros(16)}, r"'rewards' has shape \(16,\), but 'observations'.*\(17,\)"),
        ({"rewards": 0.0}, "'rewards' has shape .*no time axis"),
        ({"actions": [[0], [0, 1]]}, "'actions' is not an array of numbers"),
        ({"actions": ["left"] * 17}, "'actions' is not an array of numbers"),
        ({"terminals": np.full(17, 0.99)}, "'terminals' must hold only 0 and 1, got 0.99"),
        ({"timeouts": np.full(17, np.nan)}, "'timeouts' must hold only 0 and 1, got nan"),
        ({"timeouts": np.zeros((17, 2))}, "'timeouts' must be one flag a step"),
        ({"next_observations": np.zeros((17, 1))}, r"but next_obs has \(17, 1\)"),
        ({"masks": np.ones(17)}, "Use from_ogbench"),
    ],
)
def test_a_mistake_is_named(change, message):
    arrays = {name: x for name, x in (d4rl(EPISODES) | change).items() if x is not None}
    with pytest.raises(ValueError, match=message):
        datasets.from_d4rl(arrays)


@given(recordings([(False, True)]), st.booleans())
def test_ogbench_keeps_final_observations(episodes, cut):
    arrays = ogbench_rows(episodes)
    if cut:  # the file stops one row early, with no flag
        arrays = {name: x[:-1] for name, x in arrays.items()}
        episodes = [*episodes[:-1], episodes[-1][:-1]]
    steps = datasets.from_ogbench(arrays)
    assert steps.reward is None
    assert as_list(steps.replace(reward=steps.obs / 2)) == whole(episodes)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_file(save, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    arrays = ogbench_rows(EPISODES)
    save(tmp_path / "maze[1].npz", **arrays, qpos=-arrays["observations"])
    steps = datasets.from_ogbench("~/maze[1].npz", info_keys=["qpos"])
    assert steps.next_obs.tolist() == [s.next_obs for s in whole(EPISODES)]
    assert steps.info["qpos"].tolist() == (-steps.obs).tolist()


def test_what_is_not_an_ogbench_file_is_named(tmp_path):
    np.savez_compressed(tmp_path / "good.npz", **ogbench_rows(EPISODES))
    data = (tmp_path / "good.npz").read_bytes()
    damaged = data[:80] + bytes(20) + data[100:]
    for name, content in {
        "empty": b"",
        "cut": data[:200],
        "damaged": damaged,
        "text": b"a,b\n",
    }.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "folder").mkdir()
    np.save(tmp_path / "one.npy", np.zeros(3))
    for name in ("empty", "cut", "damaged", "text", "folder", "one.npy"):
        with pytest.raises(ValueError, match=f"{name} cannot be read as an .npz file"):
            datasets.from_ogbench(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="absent"):
        datasets.from_ogbench(tmp_path / "absent")
    with pytest.raises(ValueError, match="Use from_d4rl"):
        datasets.from_ogbench(qlearning(EPISODES))
    with pytest.raises(TypeError, match="got tuple"):
        datasets.from_ogbench((ogbench_rows(EPISODES),) * 2)


def test_no_optional_package_is_imported():
    code = (
        "import sys; sys.modules.update(dict.fromkeys("
        "['minari', 'h5py', 'ogbench', 'flashbax', 'gymnasium', 'tensorstore']));"
        "from jaxroll import datasets; datasets.from_d4rl('a.hdf5')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.endswith("pip install 'jaxroll[d4rl]'\n")
