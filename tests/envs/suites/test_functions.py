import pickle
import random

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


@pytest.mark.parametrize("draw", [np.random.rand, random.random, lambda: random.randrange(2)])
def test_a_draw_from_a_global_generator_is_refused(draw):
    random.seed(0)
    with pytest.raises(ValueError, match="reset gives other results"):
        trace(envs.from_functions(lambda key: (0, draw()), step, action_space=envs.Discrete(2)))
    with pytest.raises(ValueError, match="step gives other results"):
        trace(corridor(lambda *args: (*step(*args)[:4], draw())))


def test_a_function_may_seed_a_global_generator_to_make_a_constant():
    def with_table(*args):
        np.random.seed(7)
        return *step(*args)[:4], np.random.rand(3)

    np.random.seed(0)
    assert trace(corridor(with_table)).info.shape == (3, 2, 3)


def test_a_step_can_report_its_own_truncation():
    def cutting(key, position, action):
        *results, info = step(key, position, action)
        return *results, results[0] == 2, info

    _, steps = run(corridor(cutting, max_steps=5), always(1), num_envs=1, num_steps=4)
    assert steps.truncated.ravel().tolist() == [False, True] * 2 and not steps.terminated.any()
    with pytest.raises(TypeError, match="truncated: expected dtype bool"):
        trace(corridor(lambda *args: (*step(*args)[:4], 1.0, None), max_steps=5))


def test_random_actions_are_uniform_among_the_legal_ones():
    env = standing(action_space=envs.Discrete([4, 2, 2]), action_mask=lambda obs: obs)
    legal = np.array([[1, 0, 1, 1], [0, 1, 1, 1], [0, 0, 0, 1]], bool)  # the last has none
    policy = jax.jit(collector.random_policy(env))
    actions = np.asarray(policy(None, np.tile(legal, (3000, 1, 1)), jax.random.key(0))[0])
    shares = [np.bincount(column, minlength=4) / 3000 for column in actions.T]
    expected = [[1 / 3, 0, 1 / 3, 1 / 3], [0, 1, 0, 0], [0.5, 0.5, 0, 0]]
    np.testing.assert_allclose(shares, expected, rtol=0.1)


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (envs.Discrete(2), np.ones(3, bool), r"action_mask: expected shape \(2,\)"),
        (envs.Discrete(2), np.zeros(2), "action_mask must be true for legal actions"),
        (envs.Discrete(2), {"a": np.ones(2, bool)}, "action_mask must be a tree like"),
        (envs.Box(0, 1, ()), True, "action_mask needs a Discrete"),
        ((envs.Discrete(1), envs.Box(0, 1, 1)), (np.ones(1, bool),) * 2, "must have None for Box"),
    ],
)
def test_a_wrong_mask_is_named(space, mask, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace(standing(action_space=space, action_mask=lambda obs: mask))
