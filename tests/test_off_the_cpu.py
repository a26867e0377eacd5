"""What an accelerator does and a CPU does not, brought about on a CPU.

The first CPU device stands in for the accelerator, and the second for the host's memory. Like all
of an accelerator's arrays, those that are split or hold 4-bit numbers are copied when NumPy reads
them, and JAX keeps that copy.
"""

import contextlib
import gc
import time
import tracemalloc

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import actors, checkpoint, collector, driver, envs, episodes, replay
from jaxroll._core import fragile, meshes
from jaxroll.checkpoint import _api, _background, _parts
from jaxroll.collector import _host_policy
from tests.support import at, random_steps

pytestmark = pytest.mark.usefixtures("quick_gc")

KEY = jax.random.key(0)
SIZE = 2**22  # bytes of one large array on the host


def host():
    return jax.devices()[1]


def split(x):
    mesh = jax.sharding.Mesh(jax.devices()[2:4], ("env",))
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P("env")))


large = pytest.mark.parametrize(
    "make",
    [lambda: split(jnp.ones((2, SIZE // 8))), lambda: jnp.ones((2, SIZE // 2), jnp.int4)],
    ids=["split", "int4"],
)


@contextlib.contextmanager
def counting_copies():
    """Yields a check of how many large arrays NumPy has allocated since, and holds."""

    def count():
        gc.collect()
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        traces = tracemalloc.take_snapshot().filter_traces([arrays]).traces
        return round(sum(trace.size for trace in traces) / SIZE)

    def holds(expected):
        # On a busy machine, the thread that filled a copy lets go of it after the read returns.
        deadline = time.monotonic() + 5
        while count() > expected and time.monotonic() < deadline:
            time.sleep(0.01)
        return count() == expected

    tracemalloc.start()
    try:
        yield holds
    finally:
        tracemalloc.stop()


@large
def test_jax_keeps_a_copy_of_an_array_that_was_read_but_not_through_an_alias(make):
    x = make()
    with counting_copies() as holds:
        assert fragile.buffer_address(fragile.alias(x)) == fragile.buffer_address(x)
        assert np.asarray(fragile.alias(x))[1, 1] == 1 and holds(0)
        assert np.asarray(x)[1, 1] == 1 and holds(1)


@large
def test_a_background_save_holds_one_copy_and_any_save_leaves_none(make, tmp_path):
    tree = [make() for _ in range(3)]
    checkpoint.save(tmp_path / "first", 0)  # Imports are slow while allocations are traced.
    writer, jobs = _background.Writer(), []
    writer.start = jobs.append
    with counting_copies() as holds:
        _api.save_with_notes(tmp_path / "background", tree, {}, writer=writer)
        assert holds(3)
        jobs.pop()()
        checkpoint.save(tmp_path / "at once", tree)
        assert holds(0)
    for name in ("background", "at once"):
        jax.tree.map(np.testing.assert_array_equal, checkpoint.restore(tmp_path / name, tree), tree)


def test_loading_a_buffer_and_unpadding_leave_no_copy():
    data = split(jnp.ones((16, SIZE // 64)))
    step = at(random_steps(0, (1, 2)), 0, 0).replace(action=jnp.zeros(SIZE // 2, jnp.int4))
    batch = episodes.init(step, max_steps=2)
    replay.from_steps(np.ones(data.shape, np.float32))  # compiles
    with counting_copies() as holds:
        assert replay.from_steps(data).size == 16
        assert len(episodes.unpad(batch)) == 1
        assert holds(0)


def filled(**options):
    steps = random_steps(0, (48, 2))
    buf = replay.init(at(steps, 0, 0), capacity=96, num_envs=2, **options)
    return replay.extend(buf, steps)


@pytest.mark.parametrize("part_bytes", [2**26, 500], ids=["whole", "in parts"])
@pytest.mark.parametrize("committed", [True, False])
def test_a_buffer_is_restored_on_its_own_device_alone(tmp_path, monkeypatch, part_bytes, committed):
    monkeypatch.setattr(_parts, "_PART_BYTES", part_bytes)
    with jax.default_device(host()):
        tree = filled(priority_exponent=0.5, device=host() if committed else None), jnp.ones(300)
    checkpoint.save(tmp_path, tree)
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        restored = checkpoint.restore(tmp_path, tree)
    for x, y in zip(*map(jax.tree.leaves, (restored, tree)), strict=True):
        assert (x.device, x.committed) == (host(), y.committed)
        np.testing.assert_array_equal(x, y)


def test_a_buffer_of_numpy_arrays_visits_a_device_only_in_parts(tmp_path, monkeypatch):
    buf, sizes = jax.device_get(filled()), []

    def spy(function):
        def call(*args):
            result = function(*args)
            sizes.extend(getattr(x, "nbytes", 0) for x in jax.tree.leaves((args, result)))
            return result

        return call

    monkeypatch.setattr(_parts, "_PART_BYTES", 500)
    for name in ("_encode", "_decode"):
        monkeypatch.setattr(_parts, name, spy(getattr(_parts, name)))
    checkpoint.save(tmp_path, buf)
    restored = checkpoint.restore(tmp_path, buf)
    assert 0 < max(sizes) < max(x.nbytes for x in jax.tree.leaves(buf)) / 3
    assert all(isinstance(x, np.ndarray) for x in jax.tree.leaves(restored))
    jax.tree.map(np.testing.assert_array_equal, restored, buf)


def test_a_buffer_on_the_host_does_not_draw_a_compiled_update_there(monkeypatch):
    def update(state, key):
        return {"weights": state["weights"] + 1, "buffer": state["buffer"]}, {}

    def run(state, **options):
        return driver.run(update, state, KEY, num_updates=2, progress=False, **options).state

    monkeypatch.setattr(meshes, "on_cpu", lambda x: x.devices() == {host()})
    state = {"weights": jnp.zeros(2), "buffer": replay.init(0.0, capacity=4, device=host())}
    with pytest.raises(ValueError, match=r"state\['buffer'\] is in host memory.*compile=False"):
        run(state)
    assert run(state, compile=False)["weights"].device == jax.devices()[0]
    assert run(jax.device_put(state, host()))["weights"].tolist() == [2, 2]


def test_the_policy_s_result_may_come_back_column_by_column(monkeypatch):
    def policy(params, obs, key):
        return jax.random.bernoulli(key, shape=(3,)).astype(jnp.int32), {"half": obs / 2}

    def make():
        return envs.from_gymnasium(gymnasium.make_vec("CartPole-v1", 3, "sync"))

    def play():
        env = make()
        col = collector.init(env, KEY, num_envs=3)
        steps = collector.collect(col, env, policy, None, KEY, num_steps=30)[1]
        records = collector.evaluate(make(), policy, None, KEY, num_episodes=3)
        with actors.Pool([make()], policy, None, KEY, num_steps=5) as pool:
            return steps, records, pool.collect(None)

    def prepare(*args, original=_host_policy.prepare):
        program = original(*args)

        def by_columns(*inputs):
            rows, *rest = program(*inputs)
            return np.asfortranarray(rows), *rest

        return by_columns

    expected = play()
    monkeypatch.setattr(_host_policy, "prepare", prepare)
    found = play()
    jax.tree.map(np.testing.assert_array_equal, found, expected)
    np.testing.assert_array_equal(found[0].extras["half"], np.asarray(found[0].obs) / 2)
