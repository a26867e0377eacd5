"""Every state cuts episodes where collected steps do not follow each other, with no second call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxroll
from jaxroll import (
    FaultError,
    _step_ids,
    collector,
    envs,
    episodes,
    fifo,
    monitor,
    replay,
    reward_scaler,
    rollout,
)
from tests.actors.support import clocks, obey
from tests.support import at

KEY, N = jax.random.key(0), 3
# Episodes of 10 steps with reward 1. The observation says nothing, so only ids can show a cut.
TENS = envs.from_functions(
    lambda key: (0, 0.0), lambda key, time, action: (time + 1, 0.0, 1.0, time == 9, None)
)


def idle(params, obs, key):
    return jnp.zeros(len(obs), jnp.int32), None


def start(seed=0, num_envs=N):
    return collector.init(TENS, jax.random.key(seed), num_envs=num_envs)


def collect(col, num_steps):
    return collector.collect(col, TENS, idle, None, KEY, num_steps=num_steps)


def first_steps(num_steps):
    """Up to 30 steps of a new collector. NumPy slices them without compiling anything."""
    return at(jax.device_get(collect(start(), 30)[1]), slice(num_steps))


def join(*parts):
    return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)


@functools.partial(jax.jit, static_argnums=0)
def add_each(add, state, steps):
    return jax.lax.scan(lambda state, step: (add(state, step), None), state, steps)[0]


def returns_of(mon):
    records = jax.device_get(monitor.recent(mon))
    return records.episode_return[records.valid].tolist()


def flatten(steps):
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), steps)


@pytest.fixture(scope="module", params=["reset", "new collector"])
def parts(request):
    """Seven steps, and then ten of new episodes."""
    col, before = collect(start(), 7)
    col = collector.reset(col, TENS, KEY) if request.param == "reset" else start(1)
    return jax.device_get((before, collect(col, 10)[1]))


@pytest.fixture(params=["two calls", "one call", "step by step"])
def feed(request, parts):
    def run(extend, state):
        whole = join(*parts)
        pieces = {
            "two calls": parts,
            "one call": [whole],
            "step by step": [at(whole, slice(t, t + 1)) for t in range(17)],
        }
        for steps in pieces[request.param]:
            state = extend(state, steps)
        jaxroll.check(state)
        return state

    return run


def test_ids_rise_by_one_and_jump_only_where_reset():
    col, first = collect(start(), 12)
    col = collector.reset(col, TENS, KEY, mask=np.array([True, False, False]))
    rises = np.diff(np.asarray(join(first, collect(col, 12)[1]).step_id, np.int64), axis=0)
    assert np.argwhere(rises != 1).tolist() == [[11, 0]]
    assert len(set(first.step_id[0].tolist() + collect(start(1), 12)[1].step_id[0].tolist())) == 6


def test_ids_wrap_without_becoming_padding():
    _, steps = collect(start().replace(_step_id=jnp.full(N, 2**32 - 4, jnp.uint32)), 10)
    assert returns_of(monitor.extend(monitor.init(num_envs=N), steps)) == [10] * N
    assert (steps.step_id > _step_ids.PADDING).all()


def test_a_monitor_forgets_the_episode_that_was_cut_off(feed):
    def extend(mon, steps):
        return monitor.extend(mon, steps.replace(info={"n": steps.reward}))

    example = collector.example(TENS, idle, None).replace(info={"n": 0.0})
    mon = feed(extend, monitor.init(num_envs=N, example=example, reduce="sum"))
    assert returns_of(mon) == monitor.recent(mon).info["n"][:N].tolist() == [10] * N


def test_a_scaler_starts_its_return_anew(feed):
    def extend(scaler, steps):
        return reward_scaler.apply(scaler, steps, gamma=1.0)[0]

    scaler = feed(extend, reward_scaler.init(num_envs=N))
    assert float(scaler.scale) == pytest.approx(np.std([*range(1, 8), *range(1, 11)]))


def test_a_rollout_bootstraps_at_the_cut(feed, parts):
    filled = feed(rollout.extend, rollout.init(at(parts[0], 0, 0), num_steps=17, num_envs=N))
    added = rollout.init(at(parts[0], 0, 0), num_steps=17, num_envs=N)
    added = add_each(rollout.add, added, join(*parts))
    for buf in (filled, added, rollout.from_steps(join(*parts))):
        buf = rollout.finish(buf, jnp.zeros((17, N)), jnp.full((17, N), 0.5), gamma=1.0, lam=1.0)
        assert np.argwhere(buf.steps.truncated[:, 0]).tolist() == [[6]]
        assert float(buf.target[0, 0]) == 7 * 1.5


@pytest.mark.parametrize(
    "options", [{}, {"compact": True}, {"track_episodes": True}, {"sequence_length": 2}], ids=str
)
def test_a_buffer_truncates_before_the_cut(feed, parts, options):
    empty = replay.init(at(parts[0], 0, 0), capacity=17 * N, num_envs=N, **options)
    buf = feed(replay.extend, empty)
    assert np.argwhere(replay.contents(buf).data.truncated[:, 0]).tolist() == [[6]]
    batch = replay.sample_n_step(buf, KEY, 200, n=17, gamma=1.0)
    time = np.asarray(batch.index) // N
    np.testing.assert_array_equal(batch.data.reward, np.where(time < 7, 7 - time, 17 - time))


def test_a_queue_truncates_and_passes_the_ids_on(feed, parts):
    q = feed(fifo.push, fifo.init(at(parts[0], 0, 0), capacity=17 * N, num_envs=N))
    taken = fifo.pop(q, length=17)[1].data
    assert np.argwhere(taken.truncated[:, 0]).tolist() == [[6]]
    np.testing.assert_array_equal(taken.step_id, join(*parts).step_id)


def test_a_batch_of_episodes_ends_at_the_cut(parts):
    batch = episodes.init(at(parts[0], 0, 0), max_steps=17, num_envs=N)
    batch = add_each(episodes.add, batch, join(*parts))
    assert batch.length.tolist() == [7] * N and batch.truncated[6].all() and batch.complete.all()


def test_a_refused_push_leaves_a_cut_and_an_empty_pop_is_padding():
    steps = first_steps(9)
    first, second, third = (at(steps, slice(t, t + 3)) for t in (0, 3, 6))
    q = fifo.push(fifo.push(fifo.init(at(steps, 0, 0), capacity=4 * N, num_envs=N), first), second)
    q, nothing = fifo.pop(q, length=4)
    q, taken = fifo.pop(fifo.push(fifo.pop(q, length=2)[0], third), length=4)
    assert taken.data.truncated[:, 0].tolist() == [True, False, False, False]

    mon = monitor.extend(monitor.extend(monitor.init(num_envs=N), first), nothing.data)
    assert monitor.extend(mon, second).running_length.tolist() == [6] * N
    with pytest.raises(FaultError, match="12 steps were padding"):
        jaxroll.check(
            replay.extend(replay.init(at(steps, 0, 0), capacity=99, num_envs=N), nothing.data)
        )


@settings(max_examples=15)
@given(st.lists(st.booleans(), min_size=24, max_size=24), st.sampled_from([1, 8]), st.booleans())
def test_skipped_steps_cut_a_buffer_like_a_python_model(kept, chunk, compact):
    steps = first_steps(24).replace(action=np.indices((24, N), np.int32)[0])
    options = {"compact": True, "track_episodes": True} if compact else {}
    buf = replay.init(at(steps, 0, 0), capacity=24 * N, num_envs=N, **options)
    for t in range(0, 24, chunk):
        rows = slice(t, t + chunk)
        buf = replay.extend(buf, at(steps, rows), mask=np.array(kept[rows]))
    times = np.flatnonzero(kept).tolist()
    held = replay.get(buf, np.arange(len(times)) * N + 1).data
    assert held.action.tolist() == times
    cut = [t % 10 != 9 and t != times[-1] and t + 1 not in times for t in times]
    assert held.truncated.tolist() == cut


@pytest.mark.parametrize("second", [slice(0, 4), slice(6, 10)], ids=["twice", "gap"])
def test_steps_out_of_order_within_one_call_are_a_fault(second):
    steps = first_steps(10)
    mon = monitor.extend(monitor.init(num_envs=N), join(at(steps, slice(4)), at(steps, second)))
    with pytest.raises(FaultError, match="came twice, or with gaps"):
        jaxroll.check(mon)


def test_a_monitor_logs_no_episode_that_lacks_steps():
    steps = first_steps(30)
    mon = monitor.extend(monitor.init(num_envs=N), at(steps, slice(3)))
    mon = monitor.extend(mon, at(steps, slice(6, 8)))
    assert mon.running_length.tolist() == [2] * N
    assert returns_of(monitor.extend(mon, at(steps, slice(8, 30)))) == [10] * 2 * N
    jaxroll.check(mon)


@pytest.mark.parametrize("num_envs", [1, N])
def test_a_dropped_collector_is_a_fault(num_envs):
    col, mon = start(num_envs=num_envs), monitor.init(num_envs=num_envs)
    for _ in range(3):
        mon = monitor.extend(mon, collect(col, 4)[1])
    assert returns_of(mon) == []
    with pytest.raises(FaultError, match=f"{2 * num_envs} times .* Keep the collector"):
        jaxroll.check(mon)


@pytest.mark.parametrize("new", ["collector", "reset", "reset of the first"])
def test_many_fresh_starts_are_no_fault_and_lose_no_episode(new):
    first = start(num_envs=64)

    def update(state, key):
        col, mon = state
        col = {
            "collector": lambda: collector.init(TENS, key, num_envs=64),
            "reset": lambda: collector.reset(col, TENS, KEY),
            "reset of the first": lambda: collector.reset(first, TENS, key),
        }[new]()
        col, steps = collect(col, 11)
        return (col, monitor.extend(mon, steps)), None

    state = first, monitor.init(num_envs=64)
    (_, mon), _ = jax.lax.scan(update, state, jax.random.split(KEY, 2000))
    jaxroll.check(mon)
    assert int(monitor.summary(mon)["episodes"]) == 2000 * 64


def test_flattened_environments_are_never_joined():
    steps = first_steps(8)
    flat, one = flatten(steps), at(steps, 0, 0)
    buf = replay.extend(replay.init(one, capacity=8 * N), flat)
    assert (replay.sample_n_step(buf, KEY, 99, n=3, gamma=1.0).data.reward == 1).all()
    assert rollout.from_steps(flat).steps.truncated[:-1].all()
    scaler = reward_scaler.apply(reward_scaler.init(), at(steps, 0), gamma=0.9)[0]
    for state in (scaler, monitor.extend(monitor.init(), flat)):
        with pytest.raises(FaultError, match="num_envs"):
            jaxroll.check(state)


@pytest.mark.parametrize("options", [{"track_episodes": True}, {"compact": True}], ids=str)
def test_normalizing_before_storing_cuts_nothing(options):
    col, one = start(), collector.example(TENS, idle, None)
    buf = replay.init(one, capacity=10 * N, num_envs=N, **options)
    for mean in (1.0, 2.0):
        col, steps = collect(col, 5)
        buf = replay.extend(buf, steps.replace(obs=steps.obs - mean, next_obs=steps.obs - mean))
    batch = jax.device_get(replay.sample_n_step(buf, KEY, 99, n=10, gamma=1.0))
    np.testing.assert_array_equal(batch.data.reward, 10 - batch.index // N)
    np.testing.assert_array_equal(batch.data.obs, np.where(batch.index // N < 5, -1, -2))


def test_steps_made_by_hand_mix_with_collected_ones_and_join_them():
    steps = first_steps(10)
    pieces = [at(steps, slice(3)), at(steps, slice(3, 6)).replace(step_id=None)]
    pieces.append(at(steps, slice(6, 10)))
    by_hand = jaxroll.Transition(0.0, 0, 0.0, False, False, 0.0)
    for example in (by_hand, at(steps, 0, 0)):
        mon, buf = monitor.init(num_envs=N), replay.init(example, capacity=99, num_envs=N)
        q = fifo.init(example, capacity=99, num_envs=N)
        on_policy = rollout.init(example, num_steps=10, num_envs=N)
        nested = replay.init({"step": example}, capacity=99, num_envs=N)
        for piece in pieces:
            mon, buf = monitor.extend(mon, piece), replay.extend(buf, piece)
            q, on_policy = fifo.push(q, piece), rollout.extend(on_policy, piece)
            nested = replay.extend(nested, {"step": piece})
        assert returns_of(mon) == [10] * N and int(nested.size) == 10 * N
        for held in (replay.contents(buf).data, fifo.pop(q, length=10)[1].data, on_policy.steps):
            assert not held.truncated.any()


def test_steps_built_from_an_example_are_no_padding():
    one = collector.example(TENS, idle, None)
    step = one.replace(reward=jnp.float32(1), terminated=jnp.bool_(True))
    mon, buf = monitor.add(monitor.init(), step), replay.add(replay.init(one, capacity=2), step)
    assert returns_of(mon) == [1] and int(buf.size) == 1
    assert rollout.add(rollout.init(one, num_steps=1), step).mask.all()
    assert int(episodes.add(episodes.init(one, max_steps=1), step).length) == 1
    jaxroll.check((mon, buf))


@pytest.mark.parametrize("ids", [np.zeros((2, N), np.int32), np.zeros((2, 1), np.uint32)])
def test_ids_of_another_type_or_shape_are_refused(ids):
    steps = first_steps(2).replace(step_id=ids)
    with pytest.raises(ValueError, match=r"steps\.step_id must be as the .* set it to None"):
        monitor.extend(monitor.init(num_envs=N), steps)


@pytest.fixture(scope="module")
def padded():
    """Episodes of 10, 4 and 7 steps, padded to 50."""
    env = envs.per_env(envs.time_limit(TENS, 10), max_steps=np.int32([10, 4, 7]))
    batch = collector.collect_episodes(env, idle, None, KEY, num_episodes=N, max_steps=50)
    return jax.device_get(episodes.to_steps(batch)[0])


class TestPadding:
    def test_a_monitor_and_a_scaler_leave_it_out(self, padded):
        mon = monitor.extend(monitor.extend(monitor.init(num_envs=N), padded), padded)
        assert monitor.recent(mon).length[:7].tolist() == [4, 7, 10, 4, 7, 10, 0]
        scaler, _ = reward_scaler.apply(reward_scaler.init(num_envs=N), padded, gamma=1.0)
        seen = np.concatenate([np.arange(1, n + 1) for n in (10, 4, 7)])
        assert float(scaler.scale) == pytest.approx(seen.std())
        jaxroll.check((mon, scaler))

    def test_a_rollout_masks_it_and_a_batch_of_episodes_ignores_it(self, padded):
        one = at(padded, 0, 0)
        filled = rollout.extend(rollout.init(one, num_steps=50, num_envs=N), padded)
        for buf in (filled, rollout.from_steps(padded)):
            assert buf.mask.sum(0, dtype=int).tolist() == [10, 4, 7]
        batch = episodes.init(one, max_steps=50, num_envs=N)
        assert episodes.add(batch, at(padded, 49)).length.tolist() == [0] * N

    def test_a_buffer_stores_none_of_it(self, padded):
        empty = replay.init(at(padded, 0, 0), capacity=99, track_episodes=True)
        by_episode = flatten(jax.tree.map(lambda x: x.swapaxes(0, 1), padded))
        loaded = replay.from_steps(by_episode, track_episodes=True)
        for buf in (replay.extend(empty, padded), replay.extend(empty, by_episode), loaded):
            assert int(buf.size) == 21
            drawn = jax.device_get(replay.sample_episodes(buf, KEY, 50, max_steps=10))
            assert set(drawn.data.reward.sum(0).tolist()) == {10, 4, 7}
        np.testing.assert_array_equal(rollout.from_steps(drawn.data).mask, drawn.valid)
        by_time = replay.extend(empty, flatten(padded))
        windows = jax.device_get(replay.sample_n_step(by_time, KEY, 200, n=2, gamma=1.0))
        assert set(windows.index[windows.data.reward == 2].tolist()) == {18, 19}  # the last alone

    def test_states_with_a_row_for_every_environment_refuse_it(self, padded):
        one = at(padded, 0, 0)
        with pytest.raises(ValueError, match=r"padded episodes.*num_envs=None"):
            replay.extend(replay.init(one, capacity=999, num_envs=N), padded)
        with pytest.raises(ValueError, match=r"padded episodes.*num_envs=None"):
            fifo.push(fifo.init(one, capacity=999, num_envs=N), padded)


def test_on_the_host_a_reset_cuts_too_and_a_bad_action_is_refused():
    env = clocks(4, 4)
    col, mon = collector.init(env, KEY, num_envs=2, carry=0), monitor.init(num_envs=2)
    for mask in (np.array([True, False]), None):
        col, steps = collector.collect(col, env, obey, 1, KEY, num_steps=3)
        col, mon = collector.reset(col, env, KEY, mask=mask), monitor.extend(mon, steps)
    col, steps = collector.collect(col, env, obey, 1, KEY, num_steps=4)
    mon = monitor.extend(mon, steps)
    jaxroll.check(mon)
    assert returns_of(mon) == [4, 4, 4]
    with pytest.raises(ValueError, match="an action outside"):
        collector.collect(col, env, obey, -1, KEY, num_steps=1)
