"""`collector.init(stagger=True)`: where first episodes are cut, and what each state makes of it."""

import contextlib

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments.classic_control.cartpole import CartPole
from gymnax.wrappers.purerl import LogWrapper
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxroll
from jaxroll import checkpoint, collector, driver, envs, logs, monitor, replay, sharding
from jaxroll._core import platforms
from tests.collector import test_values
from tests.envs.host.test_gymnasium import counting
from tests.envs.support import SUITE_MARKS, always
from tests.plot.test_fairness import drawn, legend, scores
from tests.support import assert_trees_close, at, walk

KEY, OTHER = jax.random.split(jax.random.key(0))
N, T = 12, 5


def count(chance, obs, key, carry):
    stops = jax.random.bernoulli(key, chance, carry.shape).astype(jnp.int32)
    return stops, {"carry": carry}, carry + 1


def limited(limit):
    return envs.time_limit(walk(None), limit)


def start(limit=N, key=KEY, **options):
    return collector.init(
        limited(limit), key, **{"num_envs": N, "stagger": True} | options, carry=0
    )


def play(col, limit=N, chance=0.0, calls=5):
    """Returns the collector, and the steps of several calls, joined and one by one."""
    parts = []
    for seed in range(calls):
        key = jax.random.key(seed)
        col, steps = collector.collect(col, limited(limit), count, chance, key, num_steps=T)
        parts.append(jax.device_get(steps))
    return col, jax.tree.map(lambda *x: np.concatenate(x), *parts), parts


def first_lengths(steps):
    done = np.asarray(steps.terminated | steps.truncated)
    assert done.any(0).all()
    return done.argmax(0) + 1


def even(limit, num_envs=N):
    return sorted(limit - i * limit // num_envs for i in range(num_envs))


def monitored(parts):
    mon = monitor.init(num_envs=N)
    for steps in parts:
        mon = monitor.extend(mon, steps)
    return mon


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 25), st.sampled_from([0.0, 0.1]), st.integers(0, 9))
def test_steps_and_records_equal_a_plain_model(limit, chance, seed):
    col = start(limit, jax.random.key(seed))
    cuts = first_lengths(play(col, limit)[1])
    assert sorted(cuts) == even(limit)
    col, steps, parts = play(col, limit, chance)
    records = []
    time, end = np.zeros(N, int), cuts
    for t in range(len(steps.reward)):
        step = at(steps, t)
        assert (step.obs[:, 0] == time).all() and (step.extras["carry"] == time).all()
        time += 1
        assert (step.next_obs == np.stack([time, step.obs[:, 1]], 1)).all()
        stops = step.action == 1
        assert (step.terminated == stops).all()
        assert (step.truncated == (time == limit) | (time == end) & ~stops).all()
        done = stops | (time == end)
        records += [(i, time[i], (t + 1) * N) for i in np.flatnonzero(done & (end == limit))]
        time, end = np.where(done, 0, time), np.where(done, limit, end)
    mon = monitored(parts)
    jaxroll.check((col, mon))
    got = jax.device_get(monitor.drain(mon)[1])
    rows = zip(*(np.asarray(x)[got.valid] for x in (got.env, got.length, got.step)), strict=True)
    assert list(rows) == records
    summary = monitor.summary(mon)
    assert (int(summary["episodes"]), int(summary["steps"])) == (len(records), 5 * T * N)


def test_without_it_nothing_is_cut_and_with_it_only_cuts_differ():
    plain, cut = (play(start(stagger=stagger))[1] for stagger in (False, True))
    assert (first_lengths(plain) == N).all()
    before = np.arange(len(cut.reward))[:, None] < first_lengths(cut)
    assert (plain.next_obs[before] == cut.next_obs[before]).all()
    assert len(jax.tree.leaves(start())) == len(jax.tree.leaves(start(stagger=False))) + 2


@pytest.mark.parametrize("first_id", [2**31, 2**32 - 3, 3 * 2**30])
def test_a_monitor_follows_the_ids_through_a_cut(first_id, monkeypatch):
    plain = start(stagger=False).replace(_step_id=jnp.full(N, first_id, jnp.uint32))
    monkeypatch.setattr(collector._compiled, "init", lambda *_: plain)
    *_, parts = play(start())
    for kept in (parts, parts[:1] + parts[2:]):  # a gap may hide a cut
        mon = monitored(kept)
        jaxroll.check(mon)
        records = monitor.recent(mon)
        assert set(records.length[records.valid].tolist()) == {N}
    with pytest.raises(jaxroll.FaultError, match="came twice"):
        jaxroll.check(monitored([parts[0], parts[0]]))


def test_a_buffer_takes_a_cut_for_a_truncation_and_adds_none():
    _, steps, parts = play(start(), chance=0.1)
    buf = replay.init(at(steps, 0, 0), capacity=5 * T * N, num_envs=N)
    for part in parts:
        buf = replay.extend(buf, part)
    jaxroll.check(buf)
    assert_trees_close(replay.contents(buf).data, steps.replace(step_id=None))


@pytest.mark.parametrize(
    ("env", "limit"),
    [
        (lambda: envs.repeat_action(limited(11), 2), 6),
        (lambda: envs.trials(limited(2), num_episodes=3), 6),
        (lambda: envs.make("CartPole-v1", max_steps_in_episode=6.0), 6),
    ],
    ids=["repeat_action", "trials", "float"],
)
def test_the_limit_is_that_of_the_outermost_episodes(env, limit):
    @jax.jit
    def run(env):
        col = collector.init(env, KEY, num_envs=N, stagger=True)
        return collector.collect(col, env, always(0), None, KEY, num_steps=2 * limit)[1]

    steps = jax.device_get(run(env()))
    cuts = first_lengths(steps)
    assert sorted(cuts) == even(limit)
    assert (steps.truncated == ((np.arange(2 * limit)[:, None] + 1 - cuts) % limit == 0)).all()


def test_each_group_of_a_per_env_limit_is_spread_over_its_own():
    limits = np.repeat([8, 40], 64)
    env = envs.per_env(limited(1), max_steps=limits)
    col = collector.init(env, KEY, num_envs=128, stagger=True)
    cuts = first_lengths(collector.collect(col, env, always(0), None, KEY, num_steps=40)[1])
    for limit in (8, 40):
        quarters = np.bincount((cuts[limits == limit] - 1) * 4 // limit)
        np.testing.assert_allclose(quarters, [16] * 4, atol=2)


def test_shards_are_spread_as_one_batch():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("env",))
    col = sharding.create(start, mesh=mesh)

    def update(col, key):
        col = start(num_envs=N // 2)
        col, _ = collector.collect(col, limited(N), count, 0.0, key, num_steps=N)
        return col, {}

    def reset(col, key):
        return collector.reset(col, limited(N), key), {}

    new, _ = sharding.data_parallel(update, col, mesh=mesh)(col, KEY)
    assert (new.carry == N - first_lengths(play(start())[1])).all()
    new, _ = sharding.data_parallel(reset, col, mesh=mesh)(new, KEY)
    assert (new._cut_in == start()._cut_in).all() and (col._cut_in == new._cut_in).all()
    col = sharding.create(start, mesh=mesh.update(axis_types=(jax.sharding.AxisType.Explicit,)))
    new = collector.reset(col, limited(N), OTHER)
    assert new._cut_in.sharding.is_equivalent_to(col._cut_in.sharding, 1)


@pytest.mark.parametrize(("resets_itself", "side"), [(False, None), (True, "cuda")])
def test_values_are_exact_at_a_cut(resets_itself, side):
    limit, size = test_values.N, test_values.N  # so a cut falls on the last row of the first call
    core = CartPole()
    params = core.default_params.replace(max_steps_in_episode=limit)
    env = envs.from_gymnax(LogWrapper(core) if resets_itself else core, params)

    def once(col, key):
        parts = test_values.policy, test_values.critic, test_values.PARAMS
        col, *rest = collector.collect_with_values(col, env, *parts, key, num_steps=4)
        return col, rest

    def run():
        col = collector.init(env, KEY, num_envs=size, carry=test_values.START, stagger=True)
        return jax.lax.scan(once, col, jax.random.split(KEY, 3))

    with platforms.forced(side):
        col, results = jax.device_get(jax.jit(run)())
    steps, value, next_value = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)
    jaxroll.check(col)
    test_values.assert_as_numpy(steps, value, next_value)
    assert_cartpoles(steps, limit)


def assert_cartpoles(steps, limit):
    cuts = first_lengths(steps)
    assert sorted(cuts) == even(limit, len(cuts))
    time = np.arange(len(steps.reward))[:, None] + 1
    assert (steps.truncated == ((time - cuts) % limit == 0)).all()
    moved = steps.obs[..., 0] + 0.02 * steps.obs[..., 1]  # Euler's step, so no reset came between
    np.testing.assert_allclose(steps.next_obs[..., 0], moved, atol=1e-6)
    ended = steps.truncated[:-1]
    assert (abs(steps.obs[1:][ended]) <= 0.05).all()
    assert (steps.obs[1:][~ended] == steps.next_obs[:-1][~ended]).all()


def test_a_reset_of_all_staggers_anew_and_one_of_some_starts_whole_episodes():
    col, _, before = play(start(), calls=1)
    cuts = first_lengths(play(start())[1])
    for mask in (None, True):
        _, steps, parts = play(collector.reset(col, limited(6), OTHER, mask=mask), 6)
        assert sorted(first_lengths(steps)) == even(6)
        records = monitor.recent(monitored(before + parts))
        assert set(records.length[records.valid].tolist()) == {6}
    assert_trees_close(collector.reset(col, limited(N), OTHER, mask=False), col)
    mask = np.arange(N) % 2 == 0
    _, steps, parts = play(collector.reset(col, limited(N), OTHER, mask=mask), calls=3)
    assert (first_lengths(steps) == np.where(mask, N, (cuts - T - 1) % N + 1)).all()
    records = monitor.recent(monitored(before + parts))
    assert set(records.env[records.valid].tolist()) >= set(np.flatnonzero(mask))
    assert set(records.length[records.valid].tolist()) == {N}


def test_it_goes_on_from_a_checkpoint(tmp_path):
    col, *_ = play(start(), calls=1)
    checkpoint.save(tmp_path / "new", col)
    restored = checkpoint.restore(tmp_path / "new", start(key=OTHER))
    assert_trees_close(play(restored)[1], play(col)[1])
    checkpoint.save(tmp_path / "plain", start(stagger=False))
    restored = checkpoint.restore(tmp_path / "plain", start())
    assert (first_lengths(play(restored)[1]) == N).all()  # the saved episodes go on
    assert sorted(first_lengths(play(collector.reset(restored, limited(N), KEY))[1])) == even(N)


@pytest.mark.slow
def test_a_random_pendulum_scores_as_without_cuts_in_the_drivers_log(tmp_path):
    env = envs.make("Pendulum-v1")

    def update(state, key):
        policy = collector.random_policy(env)
        col, steps = collector.collect(state["col"], env, policy, None, key, num_steps=50)
        return {"col": col, "mon": monitor.extend(state["mon"], steps)}, {}

    col = collector.init(env, KEY, num_envs=400, stagger=True)
    state = {"col": col, "mon": monitor.init(num_envs=400)}
    state = driver.run(update, state, KEY, num_updates=9, out=tmp_path, progress=False).state
    table = logs.load_results(tmp_path)
    assert set(table["l"]) == {200} and len(table) == 2 + 400 + 100
    assert table["r"].mean() == pytest.approx(-1206, abs=50)
    assert float(monitor.summary(state["mon"])["return_mean"]) == pytest.approx(-1206, abs=50)
    assert drawn(table).get_legend() is None
    assert scores(table).mean() == pytest.approx(-1206, abs=60)


def test_scores_are_fair_where_successes_end_before_their_cuts():
    def step(key, wins, action):
        return wins, 0.0, wins.astype(jnp.float32), wins, None

    env = envs.from_functions(lambda key: (jax.random.bernoulli(key, 0.3), 0.0), step, max_steps=20)
    col = collector.init(env, KEY, num_envs=2000, stagger=True)
    _, steps = collector.collect(col, env, always(0), None, KEY, num_steps=60)
    mon = monitor.extend(monitor.init(num_envs=2000, capacity=2**14), steps)
    table = logs.to_dataframe(monitor.recent(mon))
    # Counting first episodes that end before their cuts would give 0.5 here.
    assert table.drop_duplicates("env")["r"].mean() == pytest.approx(0.3, abs=0.03)
    assert float(monitor.summary(mon)["return_mean"]) == pytest.approx(0.3, abs=0.03)
    np.testing.assert_allclose(scores(table), 0.3, atol=0.07)
    assert "too short to score" in legend(drawn(table[table["step"] <= 25 * 2000]))[0]


@pytest.mark.parametrize(
    "kind", ["sync", "vector_entry_point", pytest.param("envpool", marks=SUITE_MARKS)]
)
def test_on_the_host(kind):
    size = limit = test_values.N
    if kind == "envpool":
        import envpool

        vector = envpool.make_gymnasium("CartPole-v1", num_envs=size, max_episode_steps=limit)
    else:
        vector = gymnasium.make_vec("CartPole-v1", size, kind, max_episode_steps=limit)
    env = envs.from_gymnasium(vector)
    col = collector.init(env, KEY, num_envs=size, carry=test_values.START, stagger=True)
    agent = test_values.policy, test_values.critic, test_values.PARAMS
    mon = monitor.init(num_envs=size)
    for _ in range(2):
        parts = []
        for key in jax.random.split(KEY, 3):
            col, *rest = collector.collect_with_values(col, env, *agent, key, num_steps=4)
            mon = monitor.extend(mon, rest[0])
            parts.append(rest)
        steps, value, next_value = jax.tree.map(lambda *x: np.concatenate(x), *parts)
        test_values.assert_as_numpy(steps, value, next_value)
        assert_cartpoles(steps, limit)
        col = collector.reset(col, env, OTHER)
    jaxroll.check(mon)
    records = monitor.recent(mon)
    assert records.length[records.valid].tolist() == [limit] * 2 * (size + 1)


def test_on_the_host_an_episode_that_ends_first_is_not_cut_and_not_counted():
    with contextlib.closing(gymnasium.make_vec("CartPole-v1", 4, max_episode_steps=60)) as vector:
        env = envs.from_gymnasium(vector)
        col = collector.init(env, KEY, num_envs=4, stagger=True)  # cuts after 15, 30 and 45 steps
        _, steps = collector.collect(col, env, always(1), None, KEY, num_steps=50)
    assert not steps.truncated.any()
    mon = monitor.extend(monitor.init(num_envs=4), steps)
    assert int(monitor.summary(mon)["episodes"]) == steps.terminated.sum() - 3


def drawn_limit():
    return envs.randomize(envs.make("CartPole-v1"), test_values.draw_limit)


def clipped():
    vector = gymnasium.wrappers.vector.ClipReward(gymnasium.make_vec("CartPole-v1", 3), 0, 1)
    return envs.from_gymnasium(vector, run_ahead=True)


@pytest.mark.parametrize(
    ("env", "stagger", "message"),
    [
        (lambda: walk(None), True, "custom has no known one. Give it one with envs.time_limit"),
        (drawn_limit, True, "CartPole-v1 has no known one"),
        (lambda: envs.from_gymnasium(counting()), True, "with max_episode_steps"),
        (clipped, True, "cannot be reset in part through ClipReward"),
        (walk, 100, "stagger must be of type bool, got int"),
    ],
)
def test_what_cannot_be_staggered_is_refused(env, stagger, message):
    with pytest.raises((TypeError, ValueError), match=message):
        collector.init(env(), KEY, num_envs=3, stagger=stagger)
