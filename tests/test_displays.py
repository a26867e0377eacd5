"""How results print, and how a Transition is indexed."""

import collections.abc
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from jax.sharding import PartitionSpec

from jaxroll import Count, Transition, driver, envs, monitor, replay, rollout

T, N = 5, 3
KEY = jax.random.key(0)


def numbered(**changes):
    """Steps whose every entry tells which step it belongs to."""
    number = np.arange(T * N, dtype=np.int32).reshape(T, N)
    obs = {"image": number[..., None, None] + np.zeros((N, 4), np.int32), "id": number}
    fields = {"extras": (number,), "step_id": number.astype(np.uint32)} | changes
    return Transition(obs, number, number / 2, number % 2 == 0, number % 3 == 0, obs, **fields)


def cells(thing):
    """The table's rows, by their first cell. It must be well-formed."""
    rows = ElementTree.fromstring(thing._repr_html_()).iter("tr")
    return {name.text: [x.text or "" for x in rest] for name, *rest in rows}


def records():
    return monitor.Records(
        episode_return=np.array([1.0, 4.0, np.nan], np.float32),
        length=np.array([2, 5, 0]),
        truncated=np.zeros(3, bool),
        env=np.arange(3),
        step=Count.of(np.array([2, 2**40, 0])),
        info=None,
        valid=np.array([True, True, False]),
        complete=np.array([True, False, False]),
    )


def results():
    steps = numbered()
    number = steps.action
    return [
        steps,
        replay.Sample(steps, steps.terminated, number[0], number[0]),
        rollout.Batch(steps, number, number, number, steps.terminated),
        records(),
    ]


@given(
    hnp.basic_indices((T, N), allow_newaxis=True)
    | hnp.integer_array_indices((T, N))
    | hnp.arrays(bool, st.sampled_from([(T,), (T, N)]))
    | st.lists(st.integers(-T, T - 1), min_size=1)
)
def test_an_index_picks_the_same_steps_in_every_leaf(index):
    wanted = np.arange(T * N).reshape(T, N)[index]
    picked = numbered()[index]
    assert isinstance(picked, Transition)
    for leaf in (picked.action, picked.obs["id"], picked.extras[0], picked.step_id):
        np.testing.assert_array_equal(leaf, wanted, strict=False)
    assert picked.next_obs["image"].shape == (*wanted.shape, N, 4)
    np.testing.assert_array_equal(picked.next_obs["image"][..., 1, 2], wanted)
    np.testing.assert_array_equal(picked.terminated, wanted % 2 == 0)


def test_a_traced_index_takes_arrays_of_both_kinds_and_keys():
    keys = jax.random.split(KEY, (T, N))
    picked = jax.jit(lambda t: numbered(info=keys)[t, [2, 0]])(3)
    assert picked.action.tolist() == [11, 9]
    assert picked.info[0] == keys[3, 2]


@pytest.mark.parametrize("index", [T, -T - 1, (0, N), (0, 0, 0), [0, T], jnp.int32(T), 0.5])
def test_an_index_that_jax_would_clip_is_refused(index):
    with pytest.raises(IndexError, match=r"leading axes \(5, 3\)"):
        jax.eval_shape(lambda steps: steps[index], numbered())


def test_other_misuses_of_an_index_are_named():
    steps = numbered()
    with pytest.raises(TypeError, match=r"steps\.obs"):
        steps["obs"]
    with pytest.raises(IndexError, match="one step"):
        steps[0, 0][0]
    with pytest.raises(ValueError, match=r"steps\.info: expected leading axes"):
        numbered(info=np.zeros((N, T)))[0]


def test_a_transition_is_not_iterable():
    assert not isinstance(numbered(), collections.abc.Iterable)
    with pytest.raises(TypeError, match="not iterable"):
        list(numbered())


def test_a_sample_without_flags_is_indexed():
    assert numbered().replace(terminated=None, truncated=None)[..., 1].obs["image"].shape[0] == T


@pytest.mark.parametrize("result", results(), ids=lambda x: type(x).__name__)
def test_a_result_prints_in_a_few_lines_whatever_its_leaves(result):
    deleted = jnp.zeros(2)
    deleted.delete()
    forms = [result, jax.eval_shape(lambda: result)]
    for leaf in (0, None, PartitionSpec("env"), deleted, KEY):
        forms.append(jax.tree.map(lambda _, leaf=leaf: leaf, result))
    shown = [(repr(x), cells(x)) for x in forms]
    jax.eval_shape(lambda x: shown.append((repr(x), cells(x))), result)
    for text, table in shown:
        assert text.startswith(f"{type(result).__name__}(")
        assert len(text.splitlines()) <= 8
        assert max(map(len, text.splitlines())) <= 100
        assert table["field"] == ["shape", "dtype", "bytes", "values"]


def test_large_arrays_show_their_type_and_small_ones_their_values():
    steps = numbered()
    assert "obs['image']: int32[5,3,3,4]" in repr(steps)
    assert cells(steps)["obs['image']"] == ["(5, 3, 3, 4)", "int32", "720 B", ""]
    assert "reward=[1.5, 2.0, 2.5]" in repr(steps[1])
    assert cells(steps[1, 1])["terminated"] == ["()", "bool", "1 B", "True"]
    narrow = jnp.array([0.5, 123456.0], jnp.bfloat16)
    assert "info=[0.5, 123392.0]" in repr(numbered(info=narrow))
    assert "data.action: int32[5,3]" in repr(results()[1])


def test_many_leaves_are_counted_and_names_stay_text():
    info = {f"<b>{i:03}$": np.zeros(100) for i in range(300)}
    steps = numbered(info=info)
    assert "+297 more" in repr(steps)
    assert cells(steps)["+280 more"][2] == "224 kB"
    assert "info['<b>000$']" in cells(steps)


def test_a_subclass_prints_its_own_fields_as_briefly():
    class Weighted(Transition):
        weight: np.ndarray = None

    steps = Weighted(*[np.zeros(99, bool)] * 6, weight=np.zeros(99, np.float32))
    assert "weight: float32[99]" in repr(steps)
    assert type(steps[0]) is Weighted


def test_records_lead_with_the_means_of_their_valid_rows():
    assert repr(records()).startswith(
        "Records(episodes=2, incomplete=1, mean_return=2.5, mean_length=3.5;"
    )
    assert cells(records())["step"] == ["(3,)", "int64", "24 B", f"[2, {2**40}, 0]"]
    assert repr(records().replace(valid=np.zeros(3, bool))).startswith("Records(episodes=0;")
    team = records().replace(episode_return=np.array([[1.0, 2.0], [3.0, 6.0], [np.nan] * 2]))
    assert "mean_return=[2.0, 4.0]" in repr(team)


def test_a_result_of_the_driver_shows_its_metrics_and_sums_up_its_state():
    state = {"params": [np.zeros(250, np.float32)] * 40, "activation": jax.nn.relu}
    diverged = np.array([False, True])
    result = driver.Result(state, 7, {"loss": np.float32([1, 2])}, True, {"r": 3.0}, diverged)
    assert " ".join(repr(result).split()) == (
        "Result(num_updates=7, interrupted=True, diverged=1 of 2; metrics['loss']=[1.0, 2.0]; "
        "evaluation['r']=3.0; state: 41 leaves in 40 kB)"
    )
    assert cells(result)["metrics['loss']"] == ["(2,)", "float32", "8 B", "[1.0, 2.0]"]
    assert cells(result)["state['params'][0]"][:3] == ["(250,)", "float32", "1 kB"]


def test_a_result_with_many_numbers_names_them_and_says_that_it_stopped():
    metrics = {f"metric_{i:02}": np.zeros(5, np.float32) for i in range(18)}
    best = {"score": np.float32([3, 4]), "num_updates": np.int32([2, 6])}
    result = driver.Result((), 7, metrics, False, stopped=True, best=best)
    names = ", ".join(list(metrics)[:16])
    assert " ".join(repr(result).split()) == (
        f"Result(num_updates=7, stopped=True; metrics: {names}, +2 more; "
        "best: num_updates=[2, 6], score=[3.0, 4.0]; state: 0 leaves in 0 B)"
    )
    assert len(repr(result).splitlines()) <= 4
    assert cells(result)["metrics['metric_17']"][3] == "[0.0, 0.0, 0.0, 0.0, 0.0]"
    summary = monitor.summary(monitor.init(num_envs=3))
    assert "episodes=0, " in repr(driver.Result((), 0, summary, False))


def test_an_env_shows_its_observations_actions_and_limit():
    env = envs.make("Pendulum-v1")
    assert repr(env) == (
        "Env(name=Pendulum-v1; obs: float32[3], action_space: Box(-2.0, 2.0, (1,)), max_steps: 200)"
    )
    wrapped = envs.with_state(envs.time_limit(envs.stack_frames(env, 2), 50))
    shown = cells(envs.per_env(wrapped, g=jnp.ones(4)))
    assert shown["obs['obs']"] == ["float32[6]"]
    assert shown["obs['state']"] == ["EnvState"]
    assert shown["max_steps"] == ["50"]
    traced = []
    jax.eval_shape(lambda x: traced.append(repr(x)), env)
    assert "obs: float32[3]" in traced[0]


def test_an_env_that_cannot_be_reset_still_prints():
    def reset(key):
        raise KeyError("goal")

    space = {"move": envs.Discrete([2, 3]), "aim": envs.Box(np.zeros(2), np.arange(1, 3), 2)}
    shown = cells(envs.from_functions(reset, lambda key, state, action: None, action_space=space))
    assert shown["obs"] == ["unknown (KeyError)"]
    assert shown["action_space['move']"] == ["Discrete([2, 3])"]
    assert shown["action_space['aim']"] == ["Box(0.0, [1, 2], (2,))"]
    assert shown["max_steps"] == ["None"]
