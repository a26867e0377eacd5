import functools
import signal

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import Transition, actors, collector, envs
from jaxroll.collector import _host, _host_blocks
from jaxroll.collector._host_policy import HostPolicy
from tests.envs.support import SUITE_MARKS, always, assert_as_alone, run

pytestmark = SUITE_MARKS
KEY = jax.random.key(0)
STICKY = {"repeat_action_probability": 0.9, "use_fire_reset": False}  # for unequal lives


def make(name="CartPole-v1", **options):
    import envpool

    return envpool.make_gymnasium(name, **{"num_envs": 3, "seed": 5} | options)


@pytest.fixture
def blocks(monkeypatch):
    """Allows compiled blocks of up to 8 steps from the start. Returns the sizes of those taken."""
    sizes, take = [], HostPolicy.take_block
    for name, value in {"_WARM_UP": 0, "_MIN_STEPS": 2, "MAX_STEPS": 8, "SECONDS": 1e6}.items():
        monkeypatch.setattr(_host_blocks, name, value)
    monkeypatch.setattr(HostPolicy, "take_block", lambda *x: sizes.append(x[-1]) or take(*x))
    return sizes


@pytest.mark.parametrize(
    ("name", "choose"),
    [
        ("CartPole-v1", lambda obs: (obs[:, 0] > -1).astype(np.int32)),
        ("Hopper-v4", lambda obs: obs[:, :3]),
    ],
)
def test_steps_are_the_pools_own_without_its_dummy_steps(name, choose, own_seeds):
    pools = [make(name, max_episode_steps=9) for _ in range(2)]
    steps = assert_as_alone(*pools, choose, 60, info_keys=["elapsed_step"])
    assert steps.truncated.any() and (name != "CartPole-v1" or steps.terminated.any())


def counting(params, obs, key, carry):
    """Its carry is the episode's time. It pushes one way, but late in an episode the other."""
    return (carry < 12).astype(np.int32), carry, carry + 1


def alone(pool, num_steps):
    """The steps of `counting` in a plain loop over a pool, without its dummy steps."""
    obs, _ = pool.reset()
    time, ended, real = np.zeros(len(obs), int), np.zeros(len(obs), bool), [[] for _ in obs]
    while min(map(len, real)) < num_steps:
        action = (time < 12).astype(np.int32)
        next_obs, reward, terminated, truncated, _ = pool.step(action)
        step = Transition(obs, action, reward, terminated, truncated, next_obs, time)
        for i in np.flatnonzero(~ended):
            real[i].append(jax.tree.map(lambda x, i=i: x[i], step))
        obs, time, ended = next_obs, np.where(ended, 0, time + 1), terminated | truncated
    columns = [jax.tree.map(lambda *x: np.stack(x), *own[:num_steps]) for own in real]
    return jax.tree.map(lambda *x: np.stack(x, 1), *columns)


def assert_joined(parts, expected):
    steps = jax.tree.map(lambda *x: np.concatenate(x), *parts)
    assert (np.diff(steps.step_id, axis=0) == 1).all()
    jax.tree.map(np.testing.assert_array_equal, steps.replace(step_id=None), expected)


@pytest.mark.parametrize(
    ("name", "options", "lengths", "sizes"),
    [
        ("CartPole-v1", {"num_envs": 8}, [9, 1, 1, 8, 25, 3, 10], [8, 7, 8, 8, 8, 2, 8, 1]),
        ("Breakout-v5", {"episodic_life": True, **STICKY}, [27, 3, 1, 30], []),
    ],
    ids=["small", "large"],
)
def test_environments_catch_up_with_their_carries(name, options, lengths, sizes, own_seeds, blocks):
    pool = make(name, **options)
    expected = alone(make(name, **options), sum(lengths) + 1)
    env = envs.from_gymnasium(pool)
    col, parts = collector.init(env, KEY, num_envs=pool.num_envs, carry=0), []
    for length, now in zip(lengths, np.cumsum(lengths), strict=True):
        col, steps = collector.collect(col, env, counting, None, KEY, num_steps=length)
        parts.append(steps)
        np.testing.assert_array_equal(col.obs, expected.obs[now])
        np.testing.assert_array_equal(col.carry, expected.extras[now])
    assert_joined(parts, jax.tree.map(lambda x: x[:-1], expected))
    assert (expected.done != expected.done[:, :1]).any() and blocks == sizes


@pytest.mark.parametrize(
    ("name", "options", "x64", "is_compiled"),
    [
        ("Pendulum-v1", {"max_episode_steps": 5}, False, True),
        ("RubiksCube-partly-scrambled-v0", {}, False, True),  # a dict, and flags that are mended
        ("FrozenLake-v1", {}, True, True),  # whose space has a wider type than the pool
        ("Hopper-v4", {"max_episode_steps": 5}, True, True),
        ("Hopper-v4", {"max_episode_steps": 5}, False, False),
    ],
)
def test_blocks_take_the_steps_that_python_takes(
    name, options, x64, is_compiled, blocks, monkeypatch
):
    with jax.enable_x64(x64):
        env = envs.from_gymnasium(make(name, **options), info_keys=["elapsed_step"])
        col, steps = run(env, num_steps=22)
        assert blocks == [8, 8, 5] * is_compiled and steps.done.any()
        monkeypatch.setattr(_host_blocks, "suit", lambda *_: False)
        expected_col, expected = run(env, num_steps=22)
    same = functools.partial(np.testing.assert_array_equal, strict=True)
    jax.tree.map(same, (col.obs, steps), (expected_col.obs, expected))


def test_a_pool_that_is_built_anew_is_compiled_anew_and_ever_later(own_seeds, blocks, monkeypatch):
    monkeypatch.setattr(_host_blocks, "_WARM_UP", 9)
    env, expected = envs.from_gymnasium(make()), alone(make(), 27)
    for num_blocks in (2, 1, 0):  # after 9, 18 and 36 steps
        blocks.clear()
        col, parts = collector.init(env, KEY, num_envs=3, carry=0), []
        for _ in range(3):
            col, steps = collector.collect(col, env, counting, None, KEY, num_steps=9)
            parts.append(steps)
        assert_joined(parts, expected)
        assert blocks == [8] * num_blocks


def test_blocks_run_only_where_the_policy_is_on_one_cpu(own_seeds, blocks):
    def policy(params, obs, key, carry):
        return counting(None, obs, key, carry + params)

    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "device"), jax.P())
    env, expected = envs.from_gymnasium(make()), alone(make(), 9)
    for place, sizes in ((everywhere, []), (jax.devices("cpu")[1], [8])):
        col = collector.init(env, KEY, num_envs=3, carry=0)
        params = jax.device_put(np.int32(0), place)
        _, steps = collector.collect(col, env, policy, params, KEY, num_steps=9)
        assert_joined([steps], expected)
        assert blocks == sizes


def test_blocks_see_what_the_policy_closes_over_and_check_its_actions(blocks):
    def policy(params, obs, key, carry):
        return jnp.where(carry == 0, 0, action), None, carry + 1

    env = envs.from_gymnasium(make("MountainCar-v0"))
    col = collector.init(env, KEY, num_envs=3, carry=0)
    for value in (0, 2, 1):
        action = jnp.full(3, value)
        col, steps = collector.collect(col, env, policy, None, KEY, num_steps=3)
        assert (steps.action[1:] == value).all()
    action = jnp.full(3, 3)
    with pytest.raises(ValueError, match="outside"):
        collector.collect(col, env, policy, None, KEY, num_steps=3)
    assert blocks == [2] * 4


def test_ctrl_c_stops_slow_steps_after_a_short_block(own_seeds, blocks, monkeypatch):
    def interrupted(*args, take=HostPolicy.take_block):
        result = take(*args)
        signal.raise_signal(signal.SIGINT)
        return result

    env = envs.from_gymnasium(make())
    col = collector.init(env, KEY, num_envs=3, carry=0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_host_blocks, "SECONDS", 1e-9)
        patch.setattr(HostPolicy, "take_block", interrupted)
        collector.collect(col, env, counting, None, KEY, num_steps=9)
    with pytest.raises(ValueError, match="out of date"):
        collector.collect(col, env, counting, None, KEY, num_steps=9)
    col = collector.init(env, KEY, num_envs=3, carry=0)
    _, steps = collector.collect(col, env, counting, None, KEY, num_steps=9)
    assert_joined([steps], alone(make(), 9))
    assert blocks == [1, 8]


def test_python_takes_the_steps_where_envpool_has_no_xla(own_seeds, blocks, monkeypatch):
    def refuse():
        raise RuntimeError("EnvPool XLA is currently unavailable on macOS.")

    pool = make()
    monkeypatch.setattr(pool, "xla", refuse)
    env = envs.from_gymnasium(pool)
    col = collector.init(env, KEY, num_envs=3, carry=0)
    _, steps = collector.collect(col, env, counting, None, KEY, num_steps=9)
    assert_joined([steps], alone(make(), 9))
    assert not blocks


def test_actors_give_the_steps_that_their_pools_give_alone(own_seeds):
    def pools():
        return make(max_episode_steps=9), make(num_envs=2, seed=50)

    vectors = list(map(envs.from_gymnasium, pools()))
    with actors.Pool(vectors, counting, None, KEY, num_steps=9, carry=0) as pool:
        parts = [pool.collect(None) for _ in range(4)]
    each = [alone(pool, 36) for pool in pools()]
    expected = jax.tree.map(lambda *x: np.concatenate(x, 1), *each)
    assert_joined(parts, expected)
    assert expected.terminated.any() and expected.truncated.any()


def test_the_key_is_added_to_the_pools_seeds():
    env = envs.from_gymnasium(make(seed=[7, 2**31 - 1, 7]))
    first, other, again = (collector.init(env, jax.random.key(n), num_envs=3) for n in (0, 1, 0))
    shift = _host.seed_from(KEY)
    np.testing.assert_array_equal(
        first.obs, make(seed=[shift + 7, shift - 1, shift + 7]).reset()[0]
    )
    assert (first.obs == again.obs).all() and (first.obs != other.obs).all()


def test_equal_pools_are_independent_actors():
    both = [envs.from_gymnasium(make()) for _ in range(2)]
    with actors.Pool(both, always(0), None, KEY, num_steps=1) as pool:
        assert len(np.unique(pool.collect(None).obs)) == 6 * 4


def test_an_evaluation_does_not_depend_on_what_was_played_before():
    def evaluate():
        return collector.evaluate(env, always(1), None, KEY, num_episodes=9).length.tolist()

    env = envs.from_gymnasium(make("FrozenLake-v1"))
    assert evaluate() == evaluate() != evaluate()[:3] * 3


def test_a_pool_behind_a_vector_wrapper_is_seeded_and_truncated():
    vector = gymnasium.vector.VectorWrapper(make("RubiksCube-partly-scrambled-v0"))
    with pytest.raises(ValueError, match="run_ahead=True"):
        envs.from_gymnasium(vector)
    env = envs.from_gymnasium(vector, run_ahead=True)
    first, other, again = (run(env, num_steps=20, seed=seed)[1] for seed in (0, 1, 0))
    assert first.truncated[-1].all() and not first.terminated.any()
    assert (first.obs["cube"] == again.obs["cube"]).all()
    assert (first.obs["cube"][0] != other.obs["cube"][0]).any()


def test_atari_frames_and_info():
    env = envs.from_gymnasium(make("Pong-v5", max_episode_steps=3), info_keys=["elapsed_step"])
    _, steps = run(env, num_steps=4)
    assert env.name == "Atari" and env.max_steps == 3
    assert steps.obs.shape == (4, 3, 4, 84, 84) and steps.obs.dtype == np.uint8
    assert steps.info["elapsed_step"][:, 0].tolist() == [1, 2, 3, 1]


def test_an_unknown_info_key_is_named():
    with pytest.raises(ValueError, match=r"no info 'life'\. Did you mean 'lives'"):
        envs.from_gymnasium(make("Pong-v5"), info_keys=["life"])


def test_an_asynchronous_pool_is_refused():
    with pytest.raises(ValueError, match=r"batch_size == num_envs.*actors\.Pool"):
        envs.from_gymnasium(make(batch_size=2))


@pytest.mark.parametrize("debugging", [jax.disable_jit, jax.debug_nans, jax.debug_infs])
def test_python_takes_the_steps_while_debugging(debugging, blocks):
    env = envs.from_gymnasium(make())
    col = collector.init(env, KEY, num_envs=3, carry=0)
    with debugging(True):
        collector.collect(col, env, counting, None, KEY, num_steps=2)
    assert not blocks
