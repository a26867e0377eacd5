import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import collector, envs
from tests.envs.support import SUITE_MARKS, always, assert_same, numpy_rules, run, trace

pytestmark = SUITE_MARKS


def create(name="fast", **options):
    import brax.envs

    with numpy_rules():
        return brax.envs.create(name, **options)


def test_steps_are_those_of_the_raw_environment():
    made = create("inverted_pendulum", backend="spring", episode_length=12, batch_size=5)

    def policy(params, obs, key):
        return jnp.array([[1.0], [0.0]]), None  # topples the pole, or leaves it standing

    env = envs.from_brax(made)
    start = collector.init(env, jax.random.key(0), num_envs=2)
    state = start._env_state
    _, steps = collector.collect(start, env, policy, None, jax.random.key(1), num_steps=12)
    assert steps.terminated[:, 0].any() and not steps.terminated[:, 1].any()
    assert steps.truncated[:, 1].tolist() == [False] * 11 + [True]

    with numpy_rules():
        step = jax.jit(jax.vmap(made.unwrapped.step))
        for t in range(np.argmax(steps.terminated[:, 0]) + 1):
            state = step(state, steps.action[t])
            got = steps.next_obs[t], steps.reward[t], steps.terminated[t]
            assert_same(got, (state.obs, state.reward, state.done), tolerance=1e-3)


def test_action_repeat_is_honoured():
    env = envs.from_brax(create(episode_length=6, action_repeat=2), info_keys=["steps"])
    _, steps = run(env, always([1.0]), num_envs=1, num_steps=6)
    assert env.max_steps == 3 and steps.info["steps"].ravel().tolist() == [2, 4, 6] * 2
    assert steps.truncated.ravel().tolist() == [False, False, True] * 2
    assert not steps.terminated.any()


def test_the_usual_limit_is_the_default():
    assert envs.from_brax("fast").max_steps == 1000


@pytest.mark.parametrize(
    ("name", "backend"), [("ant", "positional"), ("hopper", "generalized"), ("humanoid", "mjx")]
)
def test_other_backends_trace(name, backend):
    steps = trace(envs.from_brax(name, backend=backend, info_keys=["x_velocity"]))
    assert steps.info["x_velocity"].shape == steps.reward.shape == (3, 2)


def test_playgrounds_training_wrappers_are_taken_off():
    from mujoco_playground import registry, wrapper

    with numpy_rules():
        raw = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    env = envs.from_brax(wrapper.wrap_for_brax_training(raw, episode_length=7))
    assert env.max_steps == 7 and trace(env).obs.shape == (3, 2, 5)


def test_bad_input_is_named():
    from brax.envs import Wrapper

    with pytest.raises(ValueError, match="Did you mean 'halfcheetah'"):
        envs.from_brax("half_cheetah")
    with pytest.raises(TypeError, match="got NoneType"):
        envs.from_brax(None)
    with pytest.raises(TypeError, match="backend can only be given with an id"):
        envs.from_brax(create(), backend="spring")
    with pytest.raises(ValueError, match="AutoResetWrapper, which cannot be taken off"):
        envs.from_brax(Wrapper(create()))
    with pytest.raises(ValueError, match="ends episodes after 5 steps"):
        envs.from_brax(create(episode_length=5), max_steps=6)
