"""Goals, episodes, write-back and the queue: no copies, and the same under vmap and sharding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from benchmarks import _compilers
from jaxroll import fifo, replay, sharding
from tests.replay.test_compiled import COLLECTIVE, EXAMPLE, KEY, STEP, mesh_and_specs
from tests.support import assert_trees_close, at

MODES = {
    "uniform": {"track_episodes": True},
    "sequences": {"track_episodes": True, "priority_exponent": 1.0, "sequence_length": 4},
    "everything": {
        "track_episodes": True,
        "compact": True,
        "priority_exponent": 1.0,
        "sequence_length": 4,
        "period": 2,
    },
}


def learn(buf, key, step, many=False):
    """Reads in every new way, writes back, and adds."""
    prioritized = "priority_exponent" in repr(buf)
    options = {"within_episode": True, "stratified": True, "pad": "period=2" in repr(buf)}
    batch = replay.sample_sequences(buf, key, 8, length=3, axis_name=None, **options)
    read = (
        batch,
        replay.sample_goals(buf, key, batch.index, gamma=0.9, axis_name=None),
        replay.sample_episodes(buf, key, 8, max_steps=5, axis_name=None),
        replay.episode_bounds(buf, batch.step_index),
        replay.priorities(buf, batch.index) if prioritized else None,
    )
    buf = replay.overwrite(buf, batch.step_index, {"reward": batch.data.reward + 1}, after=read)
    if prioritized:
        buf = replay.update_priorities(buf, batch.index, batch.data.reward[0], after=read)
    step = jax.tree.map(lambda x: jnp.stack([x, x]), step) if many else step
    options = {"priority": step.reward} if prioritized else {}
    return (replay.extend if many else replay.add)(buf, step, after=read, **options), read


def total(tree):
    return sum(jnp.sum(x.astype(jnp.float32)) for x in jax.tree.leaves(tree))


def described(mode):
    return jax.eval_shape(lambda: replay.init(EXAMPLE, capacity=2**20, num_envs=8, **MODES[mode]))


@pytest.mark.parametrize(
    ("mode", "many"),
    [("uniform", False), ("uniform", True), ("sequences", False), ("everything", False)],
)
def test_a_learner_copies_nothing(mode, many, assert_no_copy):
    def run(buf, step, keys):
        def body(buf, key):
            buf, read = learn(buf, key, step, many)
            return buf, total(read)

        return jax.lax.scan(body, buf, keys)

    assert_no_copy(run, described(mode), STEP, jax.random.split(KEY, 4))


@pytest.mark.parametrize("mode", ["uniform", "sequences"])
def test_goals_of_one_field_then_an_add_copy_nothing(mode, assert_no_copy):
    def body(buf, key):
        index = jax.random.randint(key, (32,), 0, 99)
        goals = replay.sample_goals(buf, key, index, fields="next_obs")
        buf = replay.truncate(replay.add(buf, STEP, after=goals), index[:8] > 9)
        return buf, total(goals)

    keys = jax.random.split(KEY, 4)
    assert_no_copy(lambda buf, keys: jax.lax.scan(body, buf, keys), described(mode), keys)


@pytest.mark.parametrize("field", ["obs", "terminated"])
def test_writing_back_under_vmap_copies_nothing(field, assert_no_copy):
    def body(buf, key):
        batch = replay.sample(buf, key, 32)
        new = jnp.flip(getattr(batch.data, field), 0)
        return replay.overwrite(buf, batch.index, {field: new}, after=batch), total(batch)

    bufs = jax.eval_shape(jax.vmap(lambda: replay.init(EXAMPLE, capacity=2**19), axis_size=2))
    run = jax.vmap(lambda buf, keys: jax.lax.scan(body, buf, keys))
    assert_no_copy(run, bufs, jax.random.split(KEY, (2, 4)))


@pytest.mark.parametrize("length", [1, 3])
def test_a_queue_copies_nothing(length, assert_no_copy):
    def run(q, steps):
        def body(q, _):
            q, taken = fifo.pop(q, length=length)
            return fifo.push(q, steps), total(taken)

        return jax.lax.scan(body, q, length=4)

    q = jax.eval_shape(lambda: fifo.init(EXAMPLE, capacity=2**20, num_envs=8))
    assert_no_copy(run, q, jax.tree.map(lambda x: np.stack([x] * length), STEP))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_no_wait_and_no_serial_scatter_on_a_deterministic_gpu(mode):
    compiled = _compilers.compile_for("h100", learn, described(mode), KEY, STEP, deterministic=True)
    cost = _compilers.cost(compiled)
    assert (cost.serial_scatters, cost.waits) == (0, 0)


def filled(mode, num_envs=8, first_env=0):
    """Environment `e` has episodes of `2 + e % 4` steps."""
    time, env = np.indices((25, num_envs), np.int32)
    env += first_env
    obs = (100 * env + time).astype(np.float32)[..., None].repeat(16, 2)
    ends = time % (2 + env % 4) == 1
    steps = EXAMPLE.replace(obs=obs, action=env, reward=obs[..., 0], next_obs=obs + 1)
    steps = steps.replace(terminated=ends & (env < 4), truncated=ends & (env >= 4))
    options = MODES[mode] | ({"episode_capacity": 20 * num_envs} if mode == "everything" else {})
    buf = replay.init(EXAMPLE, capacity=20 * num_envs, num_envs=num_envs, **options)
    return replay.extend(buf, steps), at(steps, 0)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["uniform", "sequences"])
def test_runs_under_vmap_and_with_x64(mode):
    (buf, step), keys = filled(mode), jax.random.split(KEY, 2)
    expected = jax.device_get(jax.jit(learn)(buf, keys[1], step))
    assert expected[1][0].valid[0].all() and expected[1][2].valid[0].all()
    with jax.enable_x64(True):
        both = jax.device_get(jax.jit(jax.vmap(learn, (None, 0, None)))(buf, keys, step))
    assert_trees_close(at(both, 1), expected, 1e-6)
    assert [x.dtype for x in jax.tree.leaves(both)] == [x.dtype for x in jax.tree.leaves(expected)]


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_each_shard_is_a_buffer_of_its_own(mode):
    buf, step = filled(mode)
    mesh, specs, buf = mesh_and_specs(buf)

    def local(buf, step):
        buf, read = learn(buf, KEY, step)
        return buf, jax.tree.map(lambda x: x[None], (read, replay.contents(buf)))

    run = jax.shard_map(local, mesh=mesh, in_specs=(specs, P("d")), out_specs=(specs, P("d")))
    compiled = jax.jit(run).lower(buf, step).compile()
    assert not COLLECTIVE.search(compiled.as_text())
    alone, step_alone = filled(mode, num_envs=2, first_env=6)
    expected = jax.device_get(jax.jit(local)(alone, step_alone)[1])
    assert_trees_close(at(jax.device_get(compiled(buf, step)[1]), 3), at(expected, 0), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_buffer_split_by_the_compiler_gives_the_same(kind):
    mesh, (buf, step) = jax.make_mesh((4,), ("env",), (kind,)), filled("everything")
    expected = jax.jit(learn)(buf, KEY, step)
    split = sharding.create(lambda buf: buf, buf, mesh=mesh)
    with jax.set_mesh(mesh):
        assert_trees_close(jax.jit(learn)(split, jax.random.key(0), step), expected, 1e-6)
