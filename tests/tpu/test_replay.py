"""The row layout, against the real TPU compiler: a loop of adds and samples copies no buffer."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxroll import Transition, fifo, replay, sharding

pytestmark = pytest.mark.tpu

BATCH = 32
COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)")
DRAWS = {
    "step": lambda buf, key: replay.sample(buf, key, BATCH),
    "n-step": lambda buf, key: replay.sample_n_step(buf, key, BATCH, n=3, gamma=0.99),
    "sequence": lambda buf, key: replay.sample_sequences(buf, key, BATCH, length=8),
    "episodes": lambda buf, key: (
        replay.sample_episodes(buf, key, 2, max_steps=16),
        replay.sample_goals(buf, key, jnp.arange(BATCH)),
    ),
}


def share(
    tpu, shape, dtype, *, chips=1, num_envs=16, draw="step", many=False, write_back=False, **options
):
    """Compiles a training loop on about 2 GB a chip, and returns the share that is stored data."""
    obs, flag = jax.ShapeDtypeStruct(shape, dtype), np.bool_(False)
    example = Transition(obs, np.int32(0), np.float32(0), flag, flag, obs)
    capacity = chips * 10**9 // (obs.size * obs.dtype.itemsize)
    buf = jax.eval_shape(
        lambda: replay.init(example, capacity=capacity, num_envs=num_envs, **options)
    )
    steps = buf._example((2, *((4,) if many else ()), *buf._step_axes))

    def run(buf, steps, key):
        def body(buf, x):
            batch = DRAWS[draw](buf, x[1])
            if write_back:
                values = {"reward": batch.data.reward + 1}
                buf = replay.overwrite(buf, batch.step_index, values, after=batch)
            buf = (replay.extend if many else replay.add)(buf, x[0], after=batch)
            if "priority_exponent" in options:
                buf = replay.update_priorities(buf, batch.index, batch.weight)
            return buf, sum(jnp.sum(x.astype(jnp.float32) ** 2) for x in jax.tree.leaves(batch))

        return jax.lax.scan(body, buf, (steps, jax.random.split(key, 2)))

    mesh, specs = tpu.mesh(chips), None
    if chips > 1:
        layout = sharding.specs(buf, axis_name="d")
        specs = (layout, P(None, "d"), P())
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=(layout, P("d")))
    key = jax.eval_shape(jax.random.key, 0)
    compiled = tpu.compile(run, *tpu.place((buf, steps, key), mesh, specs))
    assert not COLLECTIVE.search(compiled.as_text())
    compact = options.get("compact") or options.get("frame_stack")
    return tpu.stored_share(compiled, buf if compact else buf._example((buf.capacity,)), chips)


@pytest.mark.parametrize(
    "shape",
    [(84, 84, 4), (64, 64, 3), (84, 84), (96, 96, 3), (210, 160, 3), (63, 63, 3), (28, 28)],
    ids=str,
)
def test_images(tpu, shape):
    assert share(tpu, shape, np.uint8) >= 0.9


@pytest.mark.parametrize("width", [17, 50, 105, 260, 376, 600, 1345, 8268])
def test_float_vectors(tpu, width):
    assert share(tpu, (width,), np.float32) >= 0.9


@pytest.mark.parametrize("num_envs", [None, 2, 5, 12, 128])
@pytest.mark.parametrize(("shape", "dtype"), [((84, 84, 4), "uint8"), ((376,), "float32")], ids=str)
def test_any_number_of_environments(tpu, shape, dtype, num_envs):
    assert share(tpu, shape, dtype, num_envs=num_envs) >= 0.9


@pytest.mark.parametrize("chips", [1, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"draw": "sequence"},
        {"draw": "n-step", "priority_exponent": 0.6},
        {"draw": "episodes", "track_episodes": True},
        {"draw": "sequence", "sequence_length": 8, "priority_exponent": 0.6, "write_back": True},
        {"compact": True},
        {"frame_stack": 4, "draw": "n-step", "priority_exponent": 0.6},
    ],
    ids=lambda options: "-".join(options),
)
def test_every_mode(tpu, chips, options):
    assert share(tpu, (84, 84, 4), np.uint8, chips=chips, **options) >= 0.9


def test_frames_first(tpu):
    options = {"frame_stack": 4, "frame_axis": 0, "draw": "sequence"}
    assert share(tpu, (4, 84, 84), np.uint8, **options) >= 0.9


@pytest.mark.parametrize("options", [{"priority_exponent": 0.6}, {"compact": True}], ids=str)
def test_extend(tpu, options):
    assert share(tpu, (64, 64, 3), np.uint8, many=True, **options) >= 0.9


@pytest.mark.parametrize("num_envs", [16, 128])
@pytest.mark.parametrize(("width", "least"), [(4, 0.35), (17, 0.9), (376, 0.9)])
def test_extend_with_vectors(tpu, width, least, num_envs):
    """The narrowest rows are copied once, but never padded to a whole lane of environments."""
    assert share(tpu, (width,), np.float32, many=True, num_envs=num_envs) >= least


def test_a_queue(tpu):
    obs = jax.ShapeDtypeStruct((84, 84, 4), np.uint8)
    q = jax.eval_shape(lambda: fifo.init(obs, capacity=2**16, num_envs=16))

    def run(q, steps):
        def body(q, x):
            q, taken = fifo.pop(q, length=4)
            return fifo.push(q, x), jnp.sum(taken.data.astype(jnp.float32) ** 2)

        return jax.lax.scan(body, q, steps)

    compiled = tpu.compile(run, *tpu.place((q, q._example((2, 4, 16))), tpu.mesh(1), None))
    assert tpu.stored_share(compiled, q._example((q.capacity,)), 1) >= 0.9
