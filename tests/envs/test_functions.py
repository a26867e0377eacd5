import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import collector, envs
from tests.envs.support import always, run, trace


def reset(key, params=None):
    return 0, {"position": 0}


def step(key, position, action, params=None):
    position += action
    goal = 3 if params is None else params["goal"]
    return position, {"position": position}, -1.0, position >= goal, {"moved": action > 0}


def corridor(step=step, **options):
    return envs.from_functions(reset, step, **{"action_space": envs.Discrete(2), **options})


def test_termination_keeps_the_final_observation():
    _, steps = run(corridor(max_steps=5), always(1), num_envs=1, num_steps=4)
    assert steps.obs["position"].ravel().tolist() == [0, 1, 2, 0]
    assert steps.next_obs["position"].ravel().tolist() == [1, 2, 3, 1]
    assert steps.terminated.ravel().tolist() == [False, False, True, False]
    assert not steps.truncated.any() and steps.info["moved"].all()


def test_the_limit_truncates_and_does_not_terminate():
    _, steps = run(corridor(max_steps=3), always(0), num_envs=1, num_steps=6)
    assert steps.truncated.ravel().tolist() == [False, False, True] * 2
    assert not steps.terminated.any()


def test_dict_parameters_can_differ_per_environment():
    env = envs.per_env(corridor(params={"goal": 9}), goal=[1, 2, 3])
    assert run(env, always(1), num_steps=6)[1].terminated.sum(0).tolist() == [6, 3, 2]


def test_it_pickles():
    copy = pickle.loads(pickle.dumps(corridor(max_steps=7, name="corridor")))
    assert (copy.name, copy.max_steps, copy.action_space.n) == ("corridor", 7, 2)
    assert trace(copy).obs["position"].shape == (3, 2)


def test_a_structured_space_is_sampled_throughout():
    space = {"keys": envs.Discrete(np.array([2, 5])), "stick": envs.Box(-1.0, 3.0, (2,))}
    policy = collector.random_policy(corridor(action_space=space))
    action, _ = jax.device_get(policy(None, jnp.zeros(500), jax.random.key(0)))
    assert [set(column) for column in action["keys"].T] == [{0, 1}, {0, 1, 2, 3, 4}]
    assert -1 <= action["stick"].min() < -0.9 and 2.9 < action["stick"].max() <= 3


def replacing(index, value):
    def changed(*args):
        results = list(step(*args))
        results[index] = value
        return tuple(results)

    return corridor(changed)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: corridor(lambda *args: step(*args)[:4]), TypeError, "step must return .* got 4"),
        (lambda: replacing(0, jnp.float32(1)), TypeError, "state: expected dtype int32"),
        (lambda: replacing(1, {"place": 1}), ValueError, r"obs\['position'\] is missing"),
        (lambda: replacing(3, 1.0), TypeError, "terminated: expected dtype bool"),
        (lambda: corridor(action_space=None), ValueError, "has no action space"),
        (lambda: corridor(action_space=2), TypeError, "envs.Discrete and envs.Box"),
        (lambda: corridor(max_steps=0), ValueError, "max_steps must be at least 1"),
        (lambda: corridor(None), TypeError, "must be functions"),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        trace(make())


def standing(reward=0.0, **options):
    def step(key, state, action):
        return state, 0.0, reward, False, None

    return envs.from_functions(lambda key: (0, 0.0), step, **options)


@pytest.mark.parametrize(
    ("space", "shape"), [(envs.Discrete([2, 3]), (2,)), (envs.Box(-1, 1, 3), (3,))]
)
def test_spaces_take_lists_and_a_bare_size(space, shape):
    env = standing(action_space=space)
    assert collector.example(env, collector.random_policy(env), None).action.shape == shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_space": envs.Discrete(0)}, "at least 1"),
        ({"action_space": envs.Discrete(2.5)}, "an integer"),
        ({"action_space": envs.Box(1, -1, (1,))}, "at most high"),
        ({"params": 1.0}, r"reset\(key, params\)"),
        ({"reward": {"a": 0.0}}, "reward must be one array"),
    ],
)
def test_mistakes_in_the_definition_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        collector.example(standing(**options), lambda _, obs, key: (obs, None), None)
