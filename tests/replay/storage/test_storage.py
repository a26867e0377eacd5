"""What goes in comes out; what cannot go in is refused."""

import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxroll
from jaxroll import Transition, replay

KEY = jax.random.key(0)
STEP = Transition(np.zeros(3, np.float32), 0, 0.0, False, False, np.zeros(3, np.float32))


def episode(obs, next_obs, reward, terminated, truncated):
    obs, next_obs, reward = (np.asarray(x, np.float32) for x in (obs, next_obs, reward))
    flags = (np.asarray(x, bool) for x in (terminated, truncated))
    return Transition(obs, np.zeros(len(obs), np.int32), reward, *flags, next_obs)


def holding(steps, capacity=8, **options):
    example = jax.tree.map(lambda x: x[0], steps)
    return replay.extend(replay.init(example, capacity=capacity, **options), steps)


def assert_same(a, b):
    def bits(x):
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return x.dtype, bits(jax.random.key_data(x))
        return x.dtype, x.shape, np.asarray(x).tobytes()

    assert jax.tree.map(bits, a) == jax.tree.map(bits, b)


@pytest.mark.parametrize("chunks", [(3, 3), (5,), (12,), (1, 0, 5)])
def test_holds_the_newest_in_order(chunks):
    buf, total = replay.init(0, capacity=5), 0
    for chunk in chunks:
        buf, total = replay.extend(buf, np.arange(total, total + chunk)), total + chunk
    assert (int(buf.size), buf.capacity, buf.num_envs) == (5, 5, None)
    assert replay.contents(buf).data.tolist() == list(range(total - 5, total))


def test_sequences_never_cross_the_head():
    data = replay.sample_sequences(holding(np.arange(6), 4), KEY, 100, length=2).data
    assert set(map(tuple, data.T.tolist())) == {(2, 3), (3, 4), (4, 5)}


@pytest.mark.parametrize("x64", [False, True])
def test_every_dtype_and_width_comes_back_bit_for_bit(x64):
    rng = np.random.default_rng(0)
    with jax.enable_x64(x64):
        kinds = ["bool", "uint8", "int8", "int4", "float16", "bfloat16", "float8_e5m2", "complex64"]
        kinds += ["float64", "int64"] if x64 else []
        items = {k: rng.uniform(0, 7, (3, 2)).astype(jnp.dtype(k)) for k in kinds}
        for width in (0, 170, 515, 1345, 9000):  # narrow blocks, padding, several wide blocks
            items[f"{width}"] = rng.integers(0, 2**32, (3, width), np.uint32).view(np.float32)
        items["keys"] = (
            jax.random.split(KEY, 3),
            jax.random.split(jax.random.key(1, impl="rbg"), 3),
        )
        buf = pickle.loads(pickle.dumps(holding(items, 3)))
        assert_same(replay.contents(buf).data, items)
        first = jax.tree.map(lambda x: x[0], items)
        assert_same(replay.get(replay.add(buf, first), 3).data, first)


@pytest.mark.parametrize("fields", [None, ("c", "e")])
def test_a_sequence_buffer_finds_each_leaf_in_its_rows(fields, default_code_generator):
    # Short neighbours, leaves that begin or end inside a block, and some that span two.
    widths = dict(zip("abcdefghij", (30, 1, 20, 7, 2, 31, 170, 40, 0, 3), strict=True))
    rng = np.random.default_rng(0)
    items = {k: rng.integers(0, 2**32, (7, n), np.uint32).view("f4") for k, n in widths.items()}
    for kind in ("bool", "int8", "int4", "bfloat16", "float8_e5m2", "complex64"):
        items[kind] = rng.uniform(0, 7, (7, 9)).astype(jnp.dtype(kind))
    buf = holding(items, 5, sequence_length=3)
    draw = jax.jit(lambda buf: replay.sample_sequences(buf, KEY, 6, length=3, fields=fields))
    batch = draw.lower(buf).compile()(buf)
    times = np.asarray(batch.index) + np.arange(3)[:, None]
    assert times.max() >= 5  # past the end of the ring
    assert_same(batch.data, {k: items[k][times] for k in fields or items})


@pytest.mark.parametrize("options", [{}, {"compact": True}, {"frame_stack": 1}])
def test_next_obs_is_the_final_observation(options):
    steps = episode([0, 1, 100], [1, 2, 101], [0, 0, 0], [0, 0, 0], [0, 1, 0])
    assert replay.get(holding(steps, **options), 1).data.next_obs == 2


@pytest.mark.parametrize(("flags", "discount"), [((1, 0), 0), ((0, 1), 0.25), ((1, 1), 0)])
def test_n_step_stops_at_the_end(flags, discount):
    steps = episode([0, 1, 100], [1, 2, 101], [1, 2, np.nan], *([0, flag, 0] for flag in flags))
    batch = jax.device_get(replay.sample_n_step(holding(steps), KEY, 32, n=3, gamma=0.5))
    i = batch.index.tolist().index(0)
    assert (batch.data.reward[i], batch.discount[i], batch.data.next_obs[i]) == (2, discount, 2)


def test_n_step_sums_narrow_rewards_in_float32():
    zeros = np.zeros(1000)
    steps = episode(zeros, zeros, zeros, zeros, zeros).replace(reward=jnp.ones(1000, jnp.bfloat16))
    batch = replay.sample_n_step(holding(steps, 1000), KEY, 8, n=2000, gamma=0.999, fields="reward")
    span = 1000 - np.asarray(batch.index)
    np.testing.assert_allclose(batch.data.reward, (1 - 0.999**span) / 0.001, rtol=1e-4)
    assert batch.data.obs is None


def test_everything_with_x64_and_raw_keys():
    with jax.enable_x64():
        steps = episode([[0, 1], [1, 2]], [[1, 2], [2, 3]], [0, 0], [0, 0], [0, 0])
        steps = steps.replace(reward=np.array([1, 1e-12]))
        buf, key = holding(steps, frame_stack=2, priority_exponent=1.0), jax.random.PRNGKey(0)
        buf = replay.update_priorities(buf, np.array([1, 2**32]), np.array([0.0, 0.0]))
        batch = replay.sample_n_step(buf, key, 2, n=2, gamma=1.0)
        assert batch.data.reward.tolist() == [1 + 1e-12] * 2
        assert replay.sample_sequences(buf, key, 2, length=2).same_episode.all()
        assert replay.sample(holding(steps), key, 2, replace=False).valid.all()
        prioritized = holding(steps, priority_exponent=1.0)
        assert replay.sample(prioritized, key, 2).index.dtype == np.int32
        with pytest.raises(jaxroll.FaultError, match=r"1 .* out of range"):
            jaxroll.check(buf)


@pytest.mark.parametrize("laps", [2**28 - 1, 2**32 - 1])
@pytest.mark.parametrize("capacity", [5, 8])
def test_indices_survive_their_wrap(capacity, laps):
    buf = replay.init(0, capacity=capacity)
    buf = buf.replace(_cursor=buf._cursor.replace(laps=jnp.uint32(laps)))
    buf = replay.extend(buf, np.arange(capacity))
    old = replay.contents(buf).index
    buf = replay.extend(buf, np.arange(capacity, capacity + 3))
    held = jax.device_get(replay.contents(buf))
    assert held.index.min() == 0 and held.index.max() >= 2**30
    assert replay.get(buf, held.index).data.tolist() == list(range(3, capacity + 3))
    assert replay.get(buf, old).valid.tolist() == [False] * 3 + [True] * (capacity - 3)


class Pair(NamedTuple):
    a: int
    b: int


def test_fields():
    x = np.arange(3)
    assert replay.get(holding({"a": x, "b": -x}), 2, fields="b").data == {"b": -2}
    assert replay.get(holding(Pair(x, -x)), 2, fields=("a",)).data == Pair(2, None)
    with pytest.raises(ValueError, match="Did you mean 'reward'"):
        replay.sample(replay.init(STEP, capacity=4), KEY, 1, fields=("rewards",))
    with pytest.raises(TypeError, match="fields needs"):
        replay.get(holding(x), 0, fields="a")


@pytest.mark.parametrize("options", [{}, {"compact": True, "priority_exponent": 1.0}])
def test_add_fields_keeps_the_steps(options):
    steps = episode([0, 1, 100], [1, 2, 101], [1, 2, 3], [0, 1, 0], [0, 0, 0])
    first = jax.tree.map(lambda x: x[0], steps)
    buf = replay.add_fields(holding(steps, 3, **options), {"extras": {"z": 0.0}})
    buf = replay.add_fields(buf, first.replace(extras={"a": 0}))
    held = replay.contents(replay.add(buf, first.replace(extras={"z": 5.0, "a": 6}))).data
    assert (held.extras["z"].tolist(), held.extras["a"].tolist()) == ([0, 0, 5], [0, 0, 6])
    assert (held.reward.tolist(), held.next_obs.tolist()) == ([2, 3, 1], [2, 101, 1])
    with pytest.raises(ValueError, match=r"example\.reward: .* not changed"):
        replay.add_fields(buf, {"reward": np.zeros(2)})
    with pytest.raises(ValueError, match="Did you mean 'extras'"):
        replay.add_fields(buf, {"extra": 0})


@pytest.mark.parametrize(
    ("shape", "options", "share"),
    [((64, 64, 3), {"compact": True}, 0.56), ((84, 84, 4), {"frame_stack": 4}, 0.16)],
)
def test_compact_memory(shape, options, share):
    def size(**options):
        obs = jax.ShapeDtypeStruct(shape, np.uint8)
        step = STEP.replace(obs=obs, next_obs=obs)
        buf = jax.eval_shape(lambda: replay.init(step, capacity=2000, num_envs=8, **options))
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(buf))

    assert size(**options) <= share * size()
    assert size() <= 1.01 * 2000 * 2 * np.prod(shape)


@pytest.mark.parametrize(("stack", "channels"), [(4, 1), (4, 3), (3, 2)])
def test_stacked_frames_of_every_kind_equal_the_plain_buffer(stack, channels):
    strip = np.random.default_rng(0).integers(0, 255, (2, 7, 450, 12 * channels), np.uint8)
    stacks = [[x[..., channels * t : channels * (t + stack)] for t in range(8)] for x in strip]

    def observations(cut):
        x = np.array(stacks[0][cut] + stacks[1][cut])
        keys = jax.random.wrap_key_data(np.stack([x[:, 0, 0]] * 2, -1).astype(np.uint32))
        return {"image": x, "line": x[:, 0, 0] / np.float32(3), "flag": x[:, 0] > 99, "key": keys}

    steps = episode(*[np.arange(14) == 6] * 5)
    steps = steps.replace(obs=observations(np.s_[:-1]), next_obs=observations(np.s_[1:]))
    stacked = holding(steps, 12, frame_stack=stack)
    assert_same(replay.contents(stacked).data, jax.tree.map(lambda x: x[2:], steps))
    assert_same(replay.sample(stacked, KEY, 64), replay.sample(holding(steps, 12), KEY, 64))
    jaxroll.check(stacked)


@pytest.mark.parametrize("where", [0, 1, 2047, 2400, 2499])
def test_one_bit_tells_large_frames_apart(where):
    frames = np.random.default_rng(0).integers(0, 256, (5, 3, 2500), np.uint8)
    obs, next_obs = (np.stack([frames[i : i + 3], frames[i + 1 : i + 4]], 2) for i in (0, 1))
    obs[1, 0, 0, where] ^= 128  # in the first environment, a step does not follow the last
    next_obs[2, 1, 0, where] ^= 1  # and in the second, frames do not move on
    zeros = np.zeros((3, 3), np.float32)
    steps = Transition(obs, zeros, zeros, zeros > 0, zeros > 0, next_obs)
    example = jax.tree.map(lambda x: x[0, 0], steps)
    buf = replay.init(example, capacity=9, num_envs=3, frame_stack=2, frame_axis=0)
    found = jax.device_get(replay.contents(replay.extend(buf, steps)))
    assert np.argwhere(~found.valid).tolist() == [[2, 1]]
    np.testing.assert_array_equal(found.data.obs[found.valid], obs[found.valid])


def test_donating_a_buffer_spares_the_step_that_was_added():
    step = jax.tree.map(jnp.asarray, STEP)
    buf = replay.add(replay.init(step, capacity=4, compact=True), step)
    assert jax.jit(replay.add, donate_argnums=0)(buf, step).size == 2
    assert not any(x.is_deleted() for x in jax.tree.leaves(step))


def test_a_batch_of_buffers():
    def make(exponent):
        buf = replay.init(STEP, capacity=9, num_envs=2, priority_exponent=exponent, compact=True)
        return replay.add(buf, jax.tree.map(lambda x: np.stack([x, x]), STEP), mask=exponent > 0)

    bufs = jax.vmap(make)(jnp.array([0.0, 0.5, 1.0]))
    assert (bufs.size.tolist(), bufs.capacity, bufs.num_envs) == ([0, 2, 2], 8, 2)
    assert "obs: float32[3,4,2,3]" in repr(bufs)
    assert "2 of 8 used" in bufs._repr_html_()
    valid = jax.vmap(lambda buf: replay.sample(buf, KEY, 1).valid[0])(bufs)
    assert valid.tolist() == [False, True, True]
    with pytest.raises(ValueError, match=r"under jax\.vmap"):
        replay.sample(bufs, KEY, 1)


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        (STEP, {"capacity": 0}, "at least 1"),
        (STEP, {"capacity": 1e6}, "must be an int"),
        (STEP, {"capacity": 2**31}, "at most"),
        (STEP, {"num_envs": 16}, "at least num_envs"),
        (STEP, {"priority_exponent": -1}, "at least 0"),
        (STEP, {"frame_stack": 2}, r"example\.obs: .* multiple of 2"),
        (STEP, {"frame_axis": 0}, "only applies with frame_stack"),
        (STEP, {"frame_stack": 3, "frame_axis": 1}, r"needs an axis 1 .* got shape \(3,\)"),
        (STEP, {"frame_stack": 3, "frame_axis": {"x": 0}}, "a tree like obs"),
        (STEP, {"frame_stack": 3, "frame_axis": 0.0}, "ints or None"),
        (STEP, {"episode_capacity": 2}, "only applies"),
        (STEP.replace(next_obs=0.0), {"compact": True}, "alike"),
        (STEP.replace(terminated=np.zeros(2, bool)), {}, "one step of one environment"),
        ({"x": 0}, {"compact": True}, "Transition"),
        ({}, {}, "no data"),
    ],
)
def test_bad_settings(example, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        replay.init(example, **{"capacity": 8, **options})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: replay.add(b, {"x": np.zeros((4, 1))}), r"step\['x'\]: expected shape"),
        (lambda b: replay.extend(b, {"x": np.zeros((4, 4))}), r"steps\['x'\]: expected shape"),
        (lambda b: replay.add(b, {"x": np.zeros((4, 4), int)}), "expected dtype"),
        (lambda b: replay.add(b, {"y": np.zeros((4, 4))}), "is missing"),
        (lambda b: replay.add(b, {"x": np.zeros((4, 4))}, mask=np.ones(4, bool)), "mask"),
        (lambda b: replay.sample(b, KEY, 0), "batch_size"),
        (lambda b: replay.sample(b, KEY, 1, replace=False), "without priorities"),
        (lambda b: replay.sample_n_step(b, KEY, 1, n=2, gamma=0.9), "Transition"),
        (lambda b: replay.sample_sequences(b, KEY, 1, length=3), "Raise its capacity"),
        (lambda b: replay.truncate(b), "truncate needs its flags"),
        (lambda b: replay.truncate(replay.init(STEP, capacity=2), np.ones(2, bool)), "mask"),
        (lambda b: replay.get(b, 0.5), "integers"),
        (lambda b: replay.update_priorities(b, np.arange(2), np.ones((2, 1))), "index's shape"),
        (lambda b: replay.update_priorities(replay.init(0, capacity=1), 0, 1), "no priorities"),
        (lambda b: replay.sample(KEY, b, 1), r"replay\.init makes one"),
    ],
)
def test_bad_calls(call, message):
    buf = replay.init({"x": np.zeros(4)}, capacity=8, num_envs=4, priority_exponent=1.0)
    with pytest.raises((ValueError, TypeError), match=message):
        call(buf)


def test_n_step_keeps_the_fields_of_a_subclass():
    class Scored(Transition):
        score: jax.Array = None

    steps = Scored(**vars(episode([0], [1], [1], [0], [0])), score=np.float32([-0.5]))
    assert replay.sample_n_step(holding(steps), KEY, 1, n=2, gamma=0.9).data.score == -0.5
