import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxroll
from jaxroll import Count, Transition, monitor
from jaxroll._core import platforms
from tests.support import assert_trees_close, at, random_steps

T, N = 5, 4


def step(reward, terminated=False, truncated=False):
    reward = np.asarray(reward, np.float32)
    flags = (np.broadcast_to(flag, reward.shape) for flag in (terminated, truncated))
    return Transition(None, None, reward, *flags, None)


def rows(r):
    columns = r.episode_return, r.length, r.truncated, r.env, r.step, r.info["id"]
    return np.stack([np.asarray(c, float) for c in columns], -1)[np.asarray(r.valid)]


@functools.cache
def empty_monitor(**options):
    example = Transition(None, None, 0.0, False, False, None, info={"id": 0})
    return monitor.init(num_envs=N, per_env=2, example=example, **options)


@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize(("capacity", "shards"), [(6, 1), (64, 1), (6, 2)])
@given(seed=st.integers(0, 10**6), end_rate=st.sampled_from([0.05, 0.3, 1.0]))
def test_matches_a_python_model(capacity, shards, seed, end_rate):
    s = random_steps(seed, (2 * T, N), end_rate=end_rate)
    s = s.replace(info={"id": s.action, "unkept": s.reward})
    abandoned = np.arange(N) == seed % N
    mon = monitor.extend(empty_monitor(capacity=capacity, shards=shards), at(s, slice(T)))
    with platforms.forced(None):  # The rest is alike on both sides, so it compiles once.
        mon = monitor.abandon(mon, abandoned)
        for t in range(T, 2 * T):
            mon = monitor.add(mon, at(s, t))
        assert_matches_the_model(mon, s, abandoned, capacity, shards)


def assert_matches_the_model(mon, s, abandoned, capacity, shards):
    total, length, episodes = np.zeros(N), np.zeros(N), []
    for t, n in np.ndindex(2 * T, N):
        if t == T and abandoned[n]:
            total[n] = length[n] = 0
        total[n] += s.reward[t, n]
        length[n] += 1
        if s.terminated[t, n] or s.truncated[t, n]:
            episodes.append(
                [total[n], length[n], not s.terminated[t, n], n, (t + 1) * N, t * N + n]
            )
            total[n] = length[n] = 0
    episodes = np.array(episodes).reshape(-1, 6)

    np.testing.assert_allclose(mon.running_return, total, atol=1e-5)
    np.testing.assert_array_equal(mon.running_length, length)
    np.testing.assert_allclose(rows(monitor.recent(mon)), episodes[-capacity:], atol=1e-5)
    each = jax.device_get(monitor.per_env(mon))
    for n in range(N):
        own = episodes[episodes[:, 3] == n][-2:]
        np.testing.assert_allclose(rows(at(each, slice(None), n)), own, atol=1e-5)
    summary = monitor.summary(mon, last=4)
    assert (int(summary.pop("episodes")), int(summary.pop("steps"))) == (len(episodes), 2 * T * N)
    if len(episodes):
        last = episodes[-4:, 0]
        expected = {f"return_{f}": getattr(last, f)() for f in ("mean", "std", "min", "max")}
        expected |= {"return_last": last[-1], "return_best": episodes[:, 0].max()}
        expected["info_mean/id"] = episodes[-4:, 5].mean()
        assert_trees_close(summary, expected | {"length_mean": episodes[-4:, 1].mean()}, 1e-5)
    drained, records = monitor.drain(mon)
    groups = [np.flatnonzero(episodes[:, 3] // (N // shards) == g) for g in range(shards)]
    kept = episodes[np.sort(np.concatenate([g[-capacity:] for g in groups]))]
    np.testing.assert_allclose(rows(records), kept, atol=1e-5)
    assert int(drained.lost) == int(mon.lost) == len(episodes) - len(kept)
    assert not monitor.drain(drained)[1].valid.any()
    assert_trees_close(monitor.recent(drained), monitor.recent(mon))


@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize("shape", [(32, 4), (67, 3)])
@given(seed=st.integers(0, 10**6), end_rate=st.sampled_from([0, 0.01, 0.1, 0.5, 1]))
def test_a_long_rollout_leaves_its_last_episodes(shape, seed, end_rate):
    done = np.random.default_rng(seed).random(shape) < end_rate
    mon = monitor.init(num_envs=shape[1], capacity=40)
    kept = monitor.recent(monitor.extend(mon, step(np.ones(shape), done)))
    time, env = (x[-40:] for x in np.nonzero(done))
    assert np.asarray(kept.env)[kept.valid].tolist() == env.tolist()
    assert np.asarray(kept.step)[kept.valid].tolist() == ((time + 1) * shape[1]).tolist()


@pytest.mark.usefixtures("both_sides")
def test_truncated_episodes_do_not_run_together():
    mon = monitor.extend(monitor.init(capacity=2), step([10, 10], truncated=True))
    assert monitor.recent(mon).episode_return.tolist() == [10, 10]


def test_unfinished_episodes_do_not_count():
    mon = monitor.init(num_envs=2)
    empty = monitor.summary(mon)
    assert int(empty.pop("episodes")) == int(empty.pop("steps")) == 0
    assert np.isnan(list(empty.values())).all()
    summary = monitor.summary(monitor.add(mon, step([10, 3], [True, False])))
    assert (int(summary["episodes"]), summary["return_mean"]) == (1, 10)


@pytest.mark.usefixtures("both_sides")
def test_an_infinite_reward_spares_later_episodes():
    mon = monitor.extend(monitor.init(capacity=2), step([np.inf, 1], True))
    assert monitor.summary(mon, last=1)["return_mean"] == 1
    assert monitor.summary(mon)["return_mean"] == np.inf


def test_step_totals_are_exact_past_two_to_the_32():
    mon = monitor.init(num_envs=2).replace(_time_steps=Count.of(2**32 - 1))
    mon = monitor.add(mon, step([1, 1], True))
    assert int(monitor.summary(mon)["steps"]) == int(monitor.recent(mon).step[0]) == 2**33


def test_losses_are_a_fault_only_for_those_who_drain():
    mon = monitor.extend(monitor.init(capacity=2), step([1, 2, 3], True))
    jaxroll.check(mon)
    with pytest.raises(jaxroll.FaultError, match="1 episodes were lost"):
        jaxroll.check(monitor.drain(mon)[0])


@pytest.mark.usefixtures("both_sides")
def test_rewards_with_trailing_axes():
    s = random_steps(0, (T, N), (2,), end_rate=0)
    s.truncated[-1] = True
    summary = monitor.summary(monitor.extend(monitor.init(num_envs=N, example=at(s, 0, 0)), s))
    np.testing.assert_allclose(summary["return_mean_by_agent"], s.reward.sum(0).mean(0), atol=1e-5)
    with pytest.raises(ValueError, match=r"give monitor\.init an example"):
        monitor.extend(monitor.init(num_envs=N), s)


def test_misuse_is_named():
    mon = monitor.init(num_envs=2)
    with pytest.raises(ValueError, match=r"step\.terminated: expected shape \(2,\)"):
        monitor.add(mon, step([1, 2, 3]))
    with pytest.raises(ValueError, match="expected 2 axes"):
        monitor.extend(mon, step([1, 2]))
    with pytest.raises(ValueError, match="capacity of 1024"):
        monitor.summary(mon, last=2000)
    with pytest.raises(ValueError, match="give init a per_env"):
        monitor.per_env(mon)
    with pytest.raises(ValueError, match=r"under jax\.vmap"):
        monitor.summary(jax.vmap(lambda: mon, axis_size=3)())
