"""Restoring a monitor into another capacity or number of shards."""

import functools
import tempfile

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxroll import Transition, checkpoint, monitor, sharding

N = 4
LAYOUTS = st.sampled_from([(1, 3), (1, 40), (2, 5), (4, 2)])  # shards and capacity


def steps(seed, first):
    done = np.random.default_rng(seed).random((6, N)) < 0.5
    time = np.broadcast_to(np.arange(first, first + 6, dtype="int32")[:, None], done.shape)
    return Transition(
        None, None, np.ones(done.shape, "float32"), done, done, None, info={"t": time}
    )


def new(shards, capacity, num_envs=N):
    example = jax.tree.map(lambda x: x[0, 0], steps(0, 0))
    return monitor.init(num_envs=num_envs, capacity=capacity, shards=shards, example=example)


def ends(steps):
    return [(int(steps.info["t"][t, 0]), env) for t, env in np.argwhere(steps.terminated).tolist()]


def kept(episodes, shards, capacity):
    groups = ([x for x in episodes if x[1] * shards // N == shard] for shard in range(shards))
    return sorted(x for group in groups for x in group[-capacity:])


def listed(records):
    records = jax.device_get(records)
    return list(zip(records.info["t"][records.valid], records.env[records.valid], strict=True))


@settings(max_examples=10)
@given(LAYOUTS, LAYOUTS, st.integers(0, 99))
def test_it_keeps_the_newest_episodes_and_goes_on(before, after, seed):
    drained, waiting, later = (steps(seed + i, 6 * i) for i in range(3))
    mon = monitor.extend(monitor.drain(monitor.extend(new(*before), drained))[0], waiting)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.save(folder, {"mon": mon})
        restored = checkpoint.restore(folder, new(*after), at="mon")
    chex.assert_trees_all_equal_shapes_and_dtypes(restored, new(*after))
    held = kept(ends(drained) + ends(waiting), *before)
    assert listed(monitor.recent(restored)) == kept(held, *after)[-after[1] :]
    assert listed(monitor.drain(restored)[1]) == kept(kept(ends(waiting), *before), *after)
    names = "episodes", "steps", "return_best", "return_last"
    mon, restored = (monitor.extend(x, later) for x in (mon, restored))
    assert [monitor.summary(restored)[x] for x in names] == [monitor.summary(mon)[x] for x in names]
    assert listed(monitor.recent(restored)) == kept(held + ends(later), *after)[-after[1] :]


def test_seeds_and_meshes(tmp_path):
    mon = monitor.extend(new(4, 30), steps(0, 0))
    checkpoint.save(tmp_path, {"one": mon, "seeds": jax.tree.map(lambda x: jnp.stack([x, x]), mon)})
    like = jax.eval_shape(jax.vmap(lambda _: new(1, 40)), jnp.arange(2))
    seeds = checkpoint.restore(tmp_path, like, at="seeds")
    assert listed(monitor.recent(jax.tree.map(lambda x: x[1], seeds))) == ends(steps(0, 0))
    like = sharding.create(functools.partial(new, 1, 40), mesh=jax.make_mesh((2,), ("env",)))
    spread = checkpoint.restore(tmp_path, like, at="one")
    assert listed(monitor.recent(spread)) == ends(steps(0, 0))
    assert jax.tree.all(jax.tree.map(lambda a, b: a.sharding == b.sharding, spread, like))
    chex.assert_trees_all_close(*(monitor.summary(x)["return_mean"] for x in (spread, mon)))
    for num_envs in (2, 8):
        with pytest.raises(ValueError, match=f"num_envs=4, but like has num_envs={num_envs}"):
            checkpoint.restore(tmp_path, new(1, 40, num_envs), at="one")
