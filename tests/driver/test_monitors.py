"""The driver sizes monitors for the update, and refuses updates that drop or move them."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import FaultError, Transition, checkpoint, collector, logs, monitor, sharding
from jaxroll._core import platforms
from jaxroll.driver._chunks import _ahead, _summary
from jaxroll.monitor import _draining
from tests.driver.test_divergence import run
from tests.driver.test_resume import KEY, no_plots
from tests.support import stop_with_chance, walk

__all__ = ["no_plots"]

T, N = 24, 8


def ending(reward):
    done = jnp.ones(reward.shape, bool)
    return Transition(None, None, reward, done, ~done, None)


def steps_of(n, mon):
    """Every step ends an episode, whose return is the number of its time step."""
    times = (n * T + jnp.arange(T)).astype("float32")
    return ending(jnp.broadcast_to(times[:, None], (T, mon.num_envs)))


def one_by_one(mon, steps, i):
    return monitor.add(mon, jax.tree.map(lambda x: x[i], steps))


FEEDS = {
    "extend": monitor.extend,
    "scan": lambda mon, steps: jax.lax.scan(lambda m, x: (monitor.add(m, x), None), mon, steps)[0],
    "cond": lambda mon, x: jax.lax.cond(x.reward[0, 0] < 0, lambda m, _: m, monitor.extend, mon, x),
    "while": lambda mon, steps: jax.lax.while_loop(
        lambda c: c[0] < T, lambda c: (c[0] + 1, one_by_one(c[1], steps, c[0])), (0, mon)
    )[1],
}


def feeding(feed):
    def update(state, key):
        n, mon = state
        mon = feed(mon, steps_of(n, mon))
        return (n + 1, mon), {}

    return update


def first(capacity=4):
    return jnp.int32(0), monitor.init(num_envs=N, capacity=capacity)


def assert_all_logged(out, updates):
    log = logs.load_results(out)
    assert list(zip(log["r"], log["env"], strict=True)) == list(np.ndindex(updates * T, N))


@pytest.mark.parametrize(("feed", "compile"), [*((x, True) for x in FEEDS), ("extend", False)])
def test_every_episode_is_logged_however_the_steps_are_given(tmp_path, feed, compile):
    result = run(feeding(FEEDS[feed]), first(), out=tmp_path, num_updates=5, compile=compile)
    assert_all_logged(tmp_path, 5)
    chex.assert_trees_all_equal_shapes_and_dtypes(result.state, first())


@pytest.mark.parametrize("max_bytes", [2**27, 12_000], ids=["ahead", "waiting"])
def test_no_episode_is_lost_while_a_gpu_has_updates_queued(tmp_path, monkeypatch, max_bytes):
    """The worst case: no episode for a while, and then one at every step."""

    def update(state, key):
        n, mon = state
        steps = steps_of(n - 5, mon)
        return (
            n + 1,
            monitor.extend(mon, steps.replace(terminated=steps.terminated & (n >= 5))),
        ), {}

    monkeypatch.setattr(_ahead, "MAX_BATCH", 2)
    monkeypatch.setattr(_draining, "_MAX_BYTES", max_bytes)
    ends = []
    options = {"chunk_size": 99, "callback": lambda result: ends.append(result.num_updates)}
    with platforms.forced("cuda"):
        run(update, first(), out=tmp_path, num_updates=30, **options)
    assert ends[:2] == ([12, 20] if max_bytes == 2**27 else [6, 7])
    log = logs.load_results(tmp_path)
    # The first returns include the steps from before.
    assert list(zip(log["r"], log["env"], strict=True))[N:] == list(np.ndindex(25 * T, N))[N:]


@pytest.mark.parametrize(
    ("num_envs", "agents", "choice"), [(None, (), None), (5, (2,), None), (5, (2,), "mean")]
)
def test_the_hosts_figures_are_those_of_summary(num_envs, agents, choice):
    def figures(key, rate):
        shape = (40, num_envs) if num_envs else (40,)
        done = jax.random.uniform(key, shape) < rate
        reward = jax.random.normal(key, shape + agents)
        options = {"example": ending(jnp.zeros(())).replace(reward=jnp.zeros(agents))}
        mon = monitor.init(num_envs=num_envs, capacity=12, logged_return=choice, **options)
        mon = monitor.extend(mon, Transition(None, None, reward, done, done & False, None))
        return mon, monitor.summary(mon)

    rates = jnp.array([0, 0.02, 0.1, 0.9])
    mon, expected = jax.jit(jax.vmap(figures))(jax.random.split(KEY, 4), rates)
    found = _summary.on_host(mon, jax.device_get(_summary.inputs(mon)))
    assert np.isnan(found["return_mean"][0])
    for name, value in found.items():
        np.testing.assert_allclose(value, np.asarray(expected[name]), rtol=1e-5, atol=1e-6)


def test_an_uncompiled_update_that_is_longer_than_expected_gets_more_room(tmp_path):
    def update(mon, key):
        calls.append(None)
        done = jnp.full((2000, N), len(calls) > 1)
        return monitor.extend(
            mon, Transition(None, None, jnp.ones((2000, N)), done, done, None)
        ), {}

    calls = []
    run(update, first()[1], out=tmp_path, num_updates=3, compile=False)
    assert len(logs.load_results(tmp_path)) == 2 * 2000 * N


def test_the_update_sees_the_capacity_that_it_asked_for(tmp_path):
    def update(state, key):
        state, _ = feeding(monitor.extend)(state, key)
        recent = monitor.recent(state[1])
        return state, {"r": recent.episode_return, "env": recent.env, **monitor.summary(state[1])}

    plain, logged = (run(update, first(11), num_updates=3, out=out) for out in (None, tmp_path))
    chex.assert_trees_all_equal(plain.metrics, logged.metrics)
    chex.assert_trees_all_equal(monitor.recent(plain.state[1]), monitor.recent(logged.state[1]))


@pytest.mark.slow
def test_a_run_resumes_with_another_capacity_on_other_devices(tmp_path):
    for updates, (devices, capacity) in enumerate([(4, 4), (1, 200), (2, 9), (2, 50)], 1):
        mesh = jax.make_mesh((devices,), ("env",), devices=jax.devices()[:devices])
        state = sharding.create(first, capacity, mesh=mesh)
        update = sharding.data_parallel(feeding(monitor.extend), state, mesh=mesh)
        result = run(update, state, out=tmp_path, num_updates=updates, resume=True)
    assert_all_logged(tmp_path, 4)
    mon = checkpoint.restore(tmp_path / "checkpoint", first())[1]
    assert monitor.summary(mon)["episodes"] == monitor.summary(result.state[1])["episodes"] == 768


def test_beyond_its_limit_of_memory_nothing_is_lost_silently(tmp_path, monkeypatch):
    monkeypatch.setattr(_draining, "_MAX_BYTES", 1000)
    with pytest.raises(FaultError, match="raise capacity"):
        run(feeding(monitor.extend), first(), out=tmp_path, num_updates=1)


def test_an_update_that_needs_the_monitors_own_shapes_still_runs(tmp_path):
    def update(state, key):
        state, _ = feeding(monitor.extend)(state, key)
        return jax.lax.cond(state[0] > 99, lambda: first(400), lambda: state), {}

    run(update, first(400), out=tmp_path, num_updates=3)
    assert_all_logged(tmp_path, 3)


@pytest.mark.parametrize("compile", [True, False])
def test_an_update_may_return_a_new_monitor(tmp_path, compile):
    update = jax.vmap(lambda mon, _: (first()[1], {}))
    state, _ = update(jnp.zeros(2), jnp.zeros(2))
    result = run(update, state, jax.random.split(KEY), out=tmp_path, compile=compile, num_updates=3)
    chex.assert_trees_all_equal_shapes(result.state, state)


def population(copy):
    def update(state, key):
        score, mon = state
        mon = jax.vmap(lambda mon, x: monitor.add(mon, ending(jnp.full(N, x))))(mon, score)
        return copy((score, mon), jnp.array([0, 2, 1])), {}

    state = jnp.arange(3.0), jax.vmap(lambda _: first()[1])(jnp.arange(3))
    return update, state, jax.random.split(KEY, 3)


def test_a_move_is_found_though_the_next_queued_update_undoes_it(tmp_path):
    swap = population(lambda state, source: jax.tree.map(lambda x: x[source], state))
    with platforms.forced("cuda"), pytest.raises(FaultError, match="Update 1 replaced"):
        run(*swap, out=tmp_path, chunk_size=4)


@pytest.mark.parametrize("compile", [True, False])
def test_monitors_that_move_between_runs_are_a_fault(tmp_path, compile):
    swap = population(lambda state, source: jax.tree.map(lambda x: x[source], state))
    with pytest.raises(FaultError, match=r"Update 1 replaced one run's Monitor at state\[1\]"):
        run(*swap, out=tmp_path, chunk_size=2, compile=compile)  # Two swaps undo each other.
    cured = population(lambda state, source: (state[0][source], state[1]))
    run(*cured, out=tmp_path, num_updates=2, compile=compile)
    runs = logs.load_runs(tmp_path).values()
    assert [x["r"].tolist() for x in runs] == [
        [a] * N + [b] * N for a, b in [(0, 0), (1, 2), (2, 1)]
    ]


def collecting(keep):
    def update(state, key):
        col, steps = collector.collect(
            state["col"], walk(), stop_with_chance, 0.5, key, num_steps=3
        )
        new = {"col": col, "mon": monitor.extend(state["mon"], steps), "idle": state["idle"]}
        return state | {name: new[name] for name in keep}, {}

    return update


def agent():
    col = collector.init(walk(), KEY, num_envs=2)
    return {"col": col, "mon": monitor.init(num_envs=2), "idle": monitor.init()}


def in_parallel(update, state):
    mesh = jax.make_mesh((2,), ("env",))
    state = sharding.create(agent, mesh=mesh)
    return sharding.data_parallel(update, state, mesh=mesh), state


WRAPPINGS = {
    "plain": lambda update, state: (update, state),
    "scan": lambda update, state: (
        lambda x, key: jax.lax.scan(jax.jit(update), x, jax.random.split(key)),
        state,
    ),
    "vmap": lambda update, state: (
        jax.vmap(update),
        jax.tree.map(lambda x: x[None], state),
        KEY[None],
    ),
    "data_parallel": in_parallel,
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize(("keep", "dropped"), [("mon", "Collector"), ("col", "Monitor")])
def test_returning_the_state_that_was_given_is_refused(wrapping, keep, dropped):
    with pytest.raises(ValueError, match=f"update returns the {dropped} at .* that it was given"):
        run(*WRAPPINGS[wrapping](collecting([keep]), agent()))


def test_states_that_the_update_leaves_alone_are_not_refused():
    def offline(state, key):
        return state, monitor.summary(state["mon"])

    state = run(collecting(["col", "mon"]), agent(), num_updates=2).state
    assert run(offline, state, num_updates=2).metrics["steps"] == 12
