"""A buffer presents what its parts declare, and a new distribution needs only its own class."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxroll
from jaxroll import Transition, checkpoint, replay, sharding
from jaxroll._core import state
from jaxroll.replay._samplers._sampler import Sampler, Starts

KEY = jax.random.key(0)
EXAMPLE = Transition(np.zeros(4, np.float32), 0, 0.0, False, False, np.zeros(4, np.float32))


class Newest(Sampler):
    """Draws the newest full windows, and counts skipped adds as faults."""

    skipped: jax.Array = jaxroll.field(env_axis=-1)

    def add(self, cursor, slot, mask, values):
        return self if mask is None else self.replace(skipped=self.skipped + jnp.int32(~mask))

    def draw(self, cursor, num_envs, key, request):
        env = jnp.arange(request.batch_size, dtype=jnp.int32) % num_envs
        found = jnp.broadcast_to(cursor.size >= request.window, env.shape)
        return Starts(jnp.full_like(env, request.window), env, found)

    def fault_counts(self):
        return {"steps skipped": self.skipped}


def test_a_new_distribution_is_one_class(tmp_path):
    empty = replay.init(0, capacity=8, num_envs=2).replace(_sampler=Newest(jnp.zeros(2, jnp.int32)))
    buf = replay.extend(empty, np.arange(12).reshape(6, 2))
    buf = replay.add(buf, np.array([-1, -1]), mask=False)
    assert replay.sample(buf, KEY, 2).data.tolist() == [10, 11]
    assert replay.sample_sequences(buf, KEY, 2, length=2).data.tolist() == [[8, 9], [10, 11]]
    assert sharding.specs(buf, axis_name="d")._sampler.skipped == P("d")
    with pytest.raises(jaxroll.FaultError, match=r"^Replay: 2 steps skipped$"):
        jaxroll.check(buf)
    checkpoint.save(tmp_path, buf)
    chex.assert_trees_all_equal(checkpoint.restore(tmp_path, empty), buf)


def test_every_part_finds_its_environments_behind_an_axis_of_runs():
    def make(exponent):
        return replay.init(
            EXAMPLE, capacity=70, num_envs=7, frame_stack=2, priority_exponent=exponent
        )

    one, many = jax.eval_shape(make, 0.5), jax.eval_shape(jax.vmap(make), np.ones(3, np.float32))
    for buf in (one, many):
        for x, axis in zip(*map(jax.tree.leaves, (buf, state.env_axes(buf))), strict=True):
            assert axis == (x.shape.index(7) if 7 in x.shape else -1)


def test_an_uneven_split_names_the_buffer_and_not_a_part():
    buf = jax.eval_shape(lambda: replay.init(EXAMPLE, capacity=12, num_envs=3, compact=True))
    with pytest.raises(ValueError, match=r"^Replay: num_envs=3 does not divide among 2 devices\.$"):
        state.check_split(buf, 2)
