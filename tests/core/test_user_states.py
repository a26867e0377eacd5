"""States that users define, alone and around the library's."""

import enum
import json
import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import jaxroll
from jaxroll import checkpoint, collector, debug, monitor, normalizer, replay, sharding
from tests.support import assert_trees_close, at, random_steps, walk


class Visits(jaxroll.State):
    counts: jax.Array = jaxroll.field(env_axis=0)
    limit: int = jaxroll.field(static=True, default=3)

    def faults(self):
        return {"visits past the limit": self.counts > self.limit}


class Box(jaxroll.State):
    item: object


class PerEnv(jaxroll.State):
    item: object = jaxroll.field(env_axis=0)


class Agent(jaxroll.State):
    visits: Visits
    buf: replay.Replay
    mon: monitor.Monitor
    updates: int = 0


def agent(num_envs=8):
    buf = replay.init(0.0, capacity=4 * num_envs, num_envs=num_envs, priority_exponent=0.5)
    return Agent(Visits(jnp.zeros(num_envs, jnp.int32)), buf, monitor.init(num_envs=num_envs))


def mesh(devices=4):
    return jax.sharding.Mesh(jax.devices()[:devices], ("env",))


WRAPPERS = {
    ".item": Box,
    "['a']": lambda x: {"a": x, "other": np.zeros(3)},
    "[1]": lambda x: (Box(np.zeros(8)), x),
}


@given(st.lists(st.sampled_from(sorted(WRAPPERS)), max_size=4), st.integers(0, 8))
def test_nesting_keeps_faults_and_environment_axes(path, faults):
    tree = Visits(np.where(np.arange(8) < faults, 4, 3))
    for step in reversed(path):
        tree = WRAPPERS[step](tree)
    specs = jax.tree.leaves_with_path(sharding.specs(tree))
    split = {jax.tree_util.keystr(place): spec for place, spec in specs if spec != P()}
    assert split == {"".join(path) + ".counts": P("env")}
    if not faults:
        return jaxroll.check(tree)
    with pytest.raises(jaxroll.FaultError) as caught:
        jaxroll.check(tree)
    where = f" at {''.join(path)}" if path else ""
    assert str(caught.value) == f"Visits{where}: {faults} visits past the limit"


def test_nested_library_states_report_each_fault_once():
    bad = normalizer.update(normalizer.init(0.0), np.float32([np.nan, 1]))
    col = collector.init(walk(), jax.random.key(0), num_envs=2, carry=Visits(jnp.int32(0)))
    col = jax.tree.map(lambda x: x + 9 if x.shape == (2,) and x.dtype == np.int32 else x, col)
    with pytest.raises(jaxroll.FaultError) as caught:
        jaxroll.check(Box([bad, col]))
    assert [line.split(" samples")[0] for line in str(caught.value).splitlines()] == [
        "Normalizer at .item[0]: 1",
        "Visits at .item[1].carry: 2 visits past the limit",
    ]
    assert set(jax.tree.leaves(sharding.specs(col))) == {
        P(),
        P("env"),
    }  # the initial carry is whole


@pytest.mark.parametrize("faults", [{"x": np.float32(0.5)}, {"x": np.int32([1, -1])}, ["x"], None])
def test_faults_that_cannot_be_counted_are_refused(faults):
    class Odd(jaxroll.State):
        def faults(self):
            return faults

    with pytest.raises(TypeError, match=r"Odd: .*fault"):
        jaxroll.check(Odd())


def test_data_parallel_equals_one_device_and_restores_onto_another_mesh(tmp_path):
    def update(state, key):
        counts = state.visits.counts * 2
        buf = replay.add(state.buf, counts.astype(jnp.float32))
        return state.replace(visits=Visits(counts), buf=buf, updates=state.updates + 1), {}

    def init():
        return agent().replace(visits=Visits(jnp.arange(8)))

    state = sharding.create(init, mesh=mesh())
    state, _ = sharding.data_parallel(update, state, mesh=mesh())(state, jax.random.key(0))
    assert state.visits.counts.tolist() == list(range(0, 16, 2))
    assert replay.contents(state.buf).data[0].tolist() == list(range(0, 16, 2))
    assert state.visits.counts.addressable_data(0).shape == (2,)
    assert "shards=4" in repr(state.mon)
    with pytest.raises(jaxroll.FaultError, match=r"Visits at \.visits: 6 visits past"):
        jaxroll.check(state)

    checkpoint.save(tmp_path, state)
    like = sharding.create(
        lambda: init().replace(mon=monitor.init(num_envs=8, shards=4)), mesh=mesh(2)
    )
    restored = checkpoint.restore(tmp_path, like)
    assert_trees_close(restored, state)
    assert restored.visits.counts.addressable_data(0).shape == (4,)
    manifest = json.loads((tmp_path / "jaxroll-checkpoint.json").read_text())
    assert {"visits/counts", "buf/priority/values", "updates"} < set(manifest["arrays"])
    with pytest.raises(ValueError, match=r"Visits at visits was saved with limit=3, .* limit=4"):
        checkpoint.restore(tmp_path, like.replace(visits=like.visits.replace(limit=4)))
    with pytest.raises(ValueError, match="Replay at buf was saved with capacity=32"):
        checkpoint.restore(tmp_path, like.replace(buf=replay.init(0.0, capacity=8, num_envs=8)))


def test_axes_count_from_either_end_and_cover_stacked_states():
    class Last(jaxroll.State):
        x: dict = jaxroll.field(env_axis=-1)

    specs = sharding.specs(Last({"a": np.zeros(8), "b": np.zeros((3, 8))}))
    assert specs.x == {"a": P("env"), "b": P(None, "env")}
    each = jax.eval_shape(jax.vmap(lambda _: monitor.init()), np.arange(8))
    assert set(jax.tree.leaves(sharding.specs(PerEnv(each)))) == {P("env")}


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"PerEnv\.item.* with no env_axis=0\. A field that holds"):
        sharding.specs(PerEnv(monitor.init(num_envs=8)))
    with pytest.raises(ValueError, match=r"Visits at \.visits: num_envs=6 .* axis 0 of counts"):
        sharding.create(lambda: agent(6), mesh=mesh())
    with pytest.raises(ValueError, match=r"Monitor at \.item: shards=1 does not divide"):
        sharding.data_parallel(lambda x, _: (x, {}), Box(monitor.init(num_envs=8)), mesh=mesh())
    with pytest.raises(ValueError, match="static field"):
        jaxroll.field(env_axis=0, static=True)
    with pytest.raises(TypeError, match="env_axis must be an int"):
        jaxroll.field(env_axis=True)
    with pytest.raises(TypeError, match="rename the field"):

        class Clash(jaxroll.State):
            faults: jax.Array


def test_only_plain_static_fields_are_compared(tmp_path):
    Mode = enum.Enum("Mode", "greedy soft")

    class Learner(jaxroll.State):
        weights: jax.Array
        apply: object = jaxroll.field(static=True)
        options: tuple = jaxroll.field(static=True)

    options = (np.int64(2), Mode.soft, "adam", None, float("nan"), float("inf"))
    checkpoint.save(tmp_path, Learner(np.ones(2), len, options))
    assert checkpoint.restore(tmp_path, Learner(np.zeros(2), sum, options)).apply is sum
    with pytest.raises(ValueError, match=r"'soft'.* but like has .*'greedy'"):
        checkpoint.restore(tmp_path, Learner(np.zeros(2), sum, (2, Mode.greedy, *options[2:])))


def test_a_state_restores_what_a_plain_container_saved(tmp_path):
    class Plain(NamedTuple):
        item: object

    checkpoint.save(tmp_path, Plain({"counts": np.arange(4)}))
    assert checkpoint.restore(tmp_path, Box(Visits(np.zeros(4, int)))).item.counts[3] == 3
    with pytest.raises(ValueError, match=r"item/counts was saved as int64\[4\]"):
        checkpoint.restore(tmp_path, Box(Visits(np.zeros(5, int))))


def test_shows_settings_and_nested_contents():
    state = agent()
    assert repr(state).startswith("Agent(visits.counts: int32[8], buf.data: float32[4,8], mon.")
    assert '<td style="text-align:left">updates</td>' in state._repr_html_()
    assert repr(sharding.specs(state.visits)) == f"Visits({P('env')!r})"
    assert_trees_close(pickle.loads(pickle.dumps(state)), state)


def test_a_copy_of_a_nested_buffer_is_found():
    step = at(random_steps(0, (1,)), 0)
    state = Box(replay.init(step, capacity=10_000))
    with pytest.raises(AssertionError, match=r"The Replay at args\[0\]\.item "):
        debug.assert_in_place(jax.jit(lambda state: Box(replay.add(state.item, step))), state)
