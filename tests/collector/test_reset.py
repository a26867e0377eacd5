"""`collector.reset`, `col.env_state`, and the groups of `collect_episodes`."""

import contextlib

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import collector, envs, monitor, replay, sharding
from tests.envs.host.test_gymnasium import counting, remembering
from tests.envs.support import SUITE_MARKS, always
from tests.support import assert_trees_close, at, stop_with_chance, walk

KEY, OTHER = jax.random.split(jax.random.key(0))
MASK = np.array([True, False, False, True])


def count(params, obs, key, carry):
    return jnp.zeros(len(obs), jnp.int32), {"carry": carry}, carry + 1


def two_steps(col):
    return collector.collect(col, walk(), count, None, KEY, num_steps=2)


def start(key=KEY):
    return collector.init(walk(), key, num_envs=4, carry=7)


def test_chosen_environments_start_anew_and_the_others_go_on():
    old, fresh = two_steps(start())[0], start(OTHER)
    new = collector.reset(old, walk(), OTHER, mask=MASK)
    assert_trees_close(new.obs, np.where(MASK[:, None], fresh.obs, old.obs))
    steps = two_steps(new)[1]
    assert steps.extras["carry"][0].tolist() == [7, 9, 9, 7]
    assert steps.truncated.tolist() == [(~MASK).tolist(), [False] * 4]  # the limit starts anew too
    assert_trees_close(collector.reset(old, walk(), OTHER).replace(_step_id=fresh._step_id), fresh)
    assert_trees_close(collector.reset(old, walk(), OTHER, mask=False), old)


@pytest.mark.parametrize("mask", [None, True, False, MASK], ids=str)
def test_a_monitor_and_a_buffer_take_the_same_mask(mask):
    chosen = np.broadcast_to(True if mask is None else mask, 4)
    steps = two_steps(start())[1]
    mon = monitor.abandon(monitor.extend(monitor.init(num_envs=4), steps), mask)
    assert mon.running_length.tolist() == np.where(chosen, 0, 2).tolist()
    buf = replay.extend(replay.init(at(steps, 0, 0), capacity=8, num_envs=4), steps)
    assert (replay.contents(replay.truncate(buf, mask)).data.truncated[-1] == chosen).all()


def test_shards_reset_as_one_device_does():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("env",))
    col = sharding.create(start, mesh=mesh)

    def update(col, _):  # with one key, in place of each device's own
        return collector.reset(col, walk(), OTHER, mask=col.obs[:, 1] < middle), {}

    middle = float(np.median(col.obs[:, 1]))
    wanted = update(start(), OTHER)[0]
    assert (wanted.obs != start().obs).any(1).sum() == 2
    assert_trees_close(sharding.data_parallel(update, col, mesh=mesh)(col, OTHER)[0], wanted)
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        col = sharding.create(start, mesh=mesh.update(axis_types=(kind,)))
        new = collector.reset(col, walk(), OTHER)
        assert_trees_close(new, collector.reset(start(), walk(), OTHER))
        for x, y in zip(jax.tree.leaves(new), jax.tree.leaves(col), strict=True):
            assert x.sharding.is_equivalent_to(y.sharding, x.ndim)


def test_the_environments_state_can_be_read_and_stepped_by_hand():
    col = two_steps(start())[0]
    assert_trees_close((col.env_state.obs, col.env_state.raw), (col.obs, col.obs))  # as in `walk`
    _, by_hand = envs.step(col.env_state, walk(), jnp.zeros(4, jnp.int32), KEY)
    assert by_hand.truncated.all()
    assert_trees_close(by_hand, at(two_steps(col)[1].replace(extras=None, step_id=None), 0))
    on_host = collector.init(envs.from_gymnasium(counting()), KEY, num_envs=3)
    with pytest.raises(TypeError, match="keeps its own state"):
        _ = on_host.env_state


def test_a_wrong_reset_is_refused():
    col = start()
    with pytest.raises(ValueError, match=r"mask: expected shape \(4,\), got \(3,\)"):
        collector.reset(col, walk(), KEY, mask=MASK[:3])
    with pytest.raises(TypeError, match="mask: expected dtype bool"):
        collector.reset(col, walk(), KEY, mask=np.arange(4))
    with pytest.raises(ValueError, match="runs custom, but env is CartPole-v1"):
        collector.reset(col, envs.make("CartPole-v1"), KEY)
    with pytest.raises(ValueError, match=r"batch of Collector states: use it under jax\.vmap"):
        collector.reset(jax.tree.map(lambda x: x[None], col), walk(), KEY)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_host_environment_is_reset_in_part(mode):
    env = envs.from_gymnasium(counting(mode))  # sees 100 * episode + time
    col = collector.init(env, KEY, num_envs=3, carry=7)
    old, _ = collector.collect(col, env, remembering, None, KEY, num_steps=3)
    col = collector.reset(old, env, KEY, mask=[False, False, True])
    steps = jax.device_get(collector.collect(col, env, remembering, None, KEY, num_steps=3)[1])
    assert steps.obs[..., 0].T.tolist() == [[300, 400, 500], [101, 200, 201], [100, 101, 102]]
    assert steps.extras["carry"][0].tolist() == [7, 8, 7] and not steps.done[:, 2].any()
    with pytest.raises(ValueError, match="out of date"):
        collector.reset(old, env, KEY, mask=[False, False, True])
    col = collector.reset(old, env, KEY)  # needs nothing of the old episodes
    assert col.obs.ravel().tolist() == [0] * 3 and col.carry.tolist() == [7] * 3


def test_a_host_environment_that_cannot_be_reset_in_part_says_so():
    env = envs.from_gymnasium(gymnasium.wrappers.vector.ClipReward(counting("SameStep"), 0, 1))
    col = collector.init(env, KEY, num_envs=3)
    with pytest.raises(ValueError, match="cannot be reset in part through ClipReward"):
        collector.reset(col, env, KEY, mask=[True, False, False])
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda: collector.reset(col, env, KEY))()


@pytest.mark.parametrize("suite", ["gymnasium", pytest.param("envpool", marks=SUITE_MARKS)])
def test_a_pool_of_cartpoles_is_reset_in_part(suite):
    if suite == "envpool":
        import envpool

        vector = envpool.make_gymnasium("CartPole-v1", num_envs=4, max_episode_steps=5)
    else:
        vector = gymnasium.make_vec("CartPole-v1", num_envs=4, max_episode_steps=5)
    env, push = envs.from_gymnasium(vector), always(1)
    old, _ = collector.collect(
        collector.init(env, KEY, num_envs=4), env, push, None, KEY, num_steps=3
    )
    col = collector.reset(old, env, KEY, mask=MASK)
    assert (abs(col.obs[MASK]) <= 0.05).all() and (col.obs[~MASK] == old.obs[~MASK]).all()
    steps = jax.device_get(collector.collect(col, env, push, None, KEY, num_steps=5)[1])
    assert steps.truncated.argmax(0).tolist() == [4, 1, 1, 4]
    moved = steps.obs[0, :, 0] + 0.02 * steps.obs[0, :, 1]  # Euler's step, from the obs returned
    np.testing.assert_allclose(steps.next_obs[0, :, 0], moved, atol=1e-6)


def test_a_group_shares_its_start_and_not_its_actions():
    def play(**options):
        return collector.collect_episodes(
            walk(9), stop_with_chance, 0.3, KEY, num_episodes=12, max_steps=9, **options
        )

    alone, grouped = jax.device_get((play(), play(group_size=4)))
    assert len(np.unique(alone.obs[0, :, 1])) == 12
    assert_trees_close(grouped.obs[0], np.repeat(alone.obs[0, :3], 4, 0))
    assert_trees_close(grouped.action, alone.action)
    assert all(len(set(group)) > 1 for group in grouped.length.reshape(3, 4).tolist())
    for size, message in [(5, "does not divide num_episodes=12"), (0, "at least 1")]:
        with pytest.raises(ValueError, match=f"group_size.*{message}"):
            play(group_size=size)
    with pytest.raises(TypeError, match="group_size must be an int"):
        play(group_size=2.0)


def test_groups_on_the_host_share_a_seed():
    def play(mode):
        with contextlib.closing(gymnasium.make_vec("CartPole-v1", 4, mode)) as vector:
            env = envs.from_gymnasium(vector)
            options = {"num_episodes": 4, "max_steps": 8, "group_size": 2}
            return collector.collect_episodes(
                env, collector.random_policy(env), None, KEY, **options
            )

    batch = jax.device_get(play("sync"))
    assert (batch.obs[0, ::2] == batch.obs[0, 1::2]).all()
    assert (batch.obs[0, 0] != batch.obs[0, 2]).all()
    assert (batch.action[:, ::2] != batch.action[:, 1::2]).any(0).all()
    with pytest.raises(ValueError, match=r"group_size needs a seed.*CartPoleVectorEnv"):
        play("vector_entry_point")
