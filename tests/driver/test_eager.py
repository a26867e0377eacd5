"""`driver.run(compile=False)`, and resuming a run whose environments are on the host."""

import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxroll
from jaxroll import (
    Transition,
    actors,
    collector,
    driver,
    episodes,
    fifo,
    logs,
    monitor,
    replay,
    reward_scaler,
    rollout,
    sharding,
)
from tests.actors.support import assert_exact, clocks, join, obey
from tests.support import assert_trees_close, stop_with_chance, walk

KEY = jax.random.key(0)


def run(update, state, num_updates, key=KEY, **options):
    options = {"progress": False, "compile": False} | options
    return driver.run(update, state, key, num_updates=num_updates, **options)


def walking():
    env = walk()

    @jax.jit
    def update(state, key):
        col, steps = collector.collect(state[0], env, stop_with_chance, 0.3, key, num_steps=4)
        mon = monitor.extend(state[1], steps)
        return (col, mon), {"ends": steps.done.sum(), "episodes": monitor.summary(mon)["episodes"]}

    return update, (collector.init(env, KEY, num_envs=2), monitor.init(num_envs=2, capacity=16))


def test_logs_and_state_are_those_of_a_compiled_run_even_after_resuming(tmp_path, capsys):
    update, state = walking()
    options = {"log_every": 3, "chunk_size": 64}  # so that the monitor must end chunks early
    expected = run(update, state, 20, out=tmp_path / "a", compile=True, **options)
    run(update, state, 9, out=tmp_path / "b", resume=True, **options)
    result = run(update, state, 20, out=tmp_path / "b", resume=True, progress=True, **options)
    jax.tree.map(np.testing.assert_array_equal, vars(result), vars(expected))
    for load, times in ((logs.load_progress, []), (logs.load_results, ["t"])):
        a, b = (
            load(tmp_path / name).drop(columns=["time", *times], errors="ignore") for name in "ab"
        )
        assert len(a) > 6 and a.equals(b)
    assert (tmp_path / "b/learning_curve.png").exists()
    assert "20/20" in (bar := capsys.readouterr().err) and "return" in bar


def test_an_update_may_use_python_and_donate():
    bump, tally = jax.jit(lambda x: x + 1, donate_argnums=0), np.zeros((), np.int32)
    rows, given = [], {"x": jnp.zeros(2), "n": 0}

    def update(state, key):
        state["x"], state["n"] = bump(state["x"]), int(state["n"]) + 2
        return state, {"tally": np.add(tally, 1, out=tally)} | ({"late": 0.5} if tally > 2 else {})

    outputs = [lambda row, step: rows.append(dict(row))]
    result = run(update, given, 3, chunk_size=3, outputs=outputs)
    assert (result.state["x"].tolist(), int(result.state["n"])) == ([3, 3], 6)
    assert [(row["tally"], row.get("late")) for row in rows] == [(1, None), (2, None), (3, 0.5)]
    assert given["x"].tolist() == [0, 0]


def test_leaves_stay_on_their_devices(tmp_path):
    def fresh():
        buf = replay.init(0.0, capacity=8, device=jax.devices()[1])
        return buf, jnp.zeros(()), monitor.init()

    def update(state, key):
        return (replay.add(state[0], state[1]), state[1] + 1, state[2]), {}

    for num_updates in (2, 4):
        buf, *rest = run(update, fresh(), num_updates, out=tmp_path, resume=True).state
        assert {(x.device.id, x.committed) for x in jax.tree.leaves(buf)} == {(1, True)}
        assert {x.device.id for x in jax.tree.leaves(rest)} == {0}
    assert replay.contents(buf).data[:4].tolist() == [0, 1, 2, 3]


def test_one_monitor_may_be_on_a_mesh_and_another_not(tmp_path):
    mesh = jax.sharding.Mesh(jax.devices()[2:4], ("env",))
    step = Transition(None, None, np.ones(2), np.ones(2, bool), np.zeros(2, bool), None)

    def update(state, key):
        return {name: monitor.add(mon, step) for name, mon in state.items()}, {}

    split = sharding.create(lambda: monitor.init(num_envs=2), mesh=mesh)
    state = {"split": split, "whole": jax.device_put(monitor.init(num_envs=2), jax.devices()[0])}
    state = run(update, state, 3, out=tmp_path, chunk_size=2).state
    assert [int(monitor.summary(mon)["episodes"]) for mon in state.values()] == [6, 6]
    assert [len(logs.load_results(tmp_path / name)) for name in state] == [6, 6]


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda state, key: state, "must return a pair"),
        (lambda state, key: ([state["x"]], {}), "structure unchanged"),
        (lambda state, key: ({"x": 0.5}, {}), r"changes state\['x'\] from int32\[\] to float32"),
        (lambda state, key: ({"x": 2**40}, {}), "does not fit in int32"),
        (lambda state, key: (state, 1.0), "metrics must be a dict"),
    ],
)
def test_mistakes_are_named(update, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(update, {"x": 0}, 2)


def test_faults_are_found():
    with pytest.raises(jaxroll.FaultError, match="did not fit"):
        run(lambda q, key: (fifo.push(q, jnp.ones(2)), {}), fifo.init(0.0, capacity=2), 2)


def test_a_host_environment_in_a_compiled_run_is_told_of_compile_false():
    env = clocks(2)

    def update(col, key):
        return collector.collect(col, env, obey, 0, key, num_steps=1)[0], {}

    with pytest.raises(TypeError, match="compile=False"):
        run(update, collector.init(env, KEY, num_envs=1), 1, compile=True)


def counting(before_failing=lambda: None, error=EOFError):
    def update(state, key):
        state["n"] += 1
        if state["n"] == 6:
            before_failing()
            raise error("the worker died")
        return state, {"n": state["n"]}

    return update


@pytest.mark.parametrize("chunk_size", [1, 4])
def test_an_error_keeps_the_updates_before_it(tmp_path, chunk_size):
    with pytest.raises(EOFError) as caught:
        run(counting(), {"n": 0}, 9, out=tmp_path, chunk_size=chunk_size)
    assert (caught.value.result.num_updates, int(caught.value.result.state["n"])) == (5, 5)
    assert logs.load_progress(tmp_path)["n"].tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("chunk_size", [1, 4])
@pytest.mark.parametrize(
    ("number", "error"),  # An AsyncVectorEnv raises the KeyboardInterrupt of a worker again.
    [(signal.SIGINT, EOFError), (signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, EOFError)],
)
def test_a_signal_that_also_kills_the_environment_saves_the_run(
    tmp_path, number, error, chunk_size
):
    update = counting(lambda: os.kill(os.getpid(), number), error)
    options = {"out": tmp_path, "resume": True, "chunk_size": chunk_size}
    if number == signal.SIGTERM:
        with pytest.raises(SystemExit, match="143"):
            run(update, {"n": 0}, 9, **options)
    else:
        result = run(update, {"n": 0}, 9, **options)
        assert (result.interrupted, result.num_updates) == (True, 5)
    assert int(run(update, {"n": 0}, 5, **options).state["n"]) == 5


@pytest.mark.parametrize("presses", [0, 2])
def test_any_other_keyboard_interrupt_is_raised_at_once(presses):
    def press():
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run(counting(press, KeyboardInterrupt), {"n": 0}, 9, chunk_size=4)


def test_a_host_collector_starts_afresh_and_no_episode_is_joined(tmp_path):
    def train(num_updates):
        env = clocks(3, 5)
        example = collector.example(env, obey, 0, carry=0)
        buf = replay.init(example, capacity=32, num_envs=2, track_episodes=True)
        state = collector.init(env, KEY, num_envs=2, carry=0), monitor.init(num_envs=2), buf

        def update(state, key):
            col, steps = collector.collect(state[0], env, obey, 1, key, num_steps=4)
            return (col, monitor.extend(state[1], steps), replay.extend(state[2], steps)), {}

        return run(update, state, num_updates, out=tmp_path, resume=True, donate=True).state

    train(1)
    stored = jax.device_get(replay.get(train(3)[2], np.arange(24).reshape(12, 2)).data)
    assert stored.truncated[:4].tolist() == [[False, False]] * 3 + [[True, True]]
    assert_exact(jax.tree.map(lambda x: x[4:12], stored), [3, 5], [1] * 8)
    assert logs.load_results(tmp_path)["l"].tolist() == [3, 3, 5, 3]


@pytest.mark.parametrize("warmed_up", [True, False], ids=["warmed up", "continued"])
def test_a_host_collector_that_has_already_stepped_logs_whole_episodes(tmp_path, warmed_up):
    env = clocks(5, info_keys=["time"])

    def update(state, key):
        col, steps = collector.collect(state[0], env, obey, 2, key, num_steps=3)
        return (col, monitor.extend(state[1], steps)), {}

    def start():
        mon = monitor.init(num_envs=1, example=collector.example(env, obey, 2), reduce="sum")
        return update((collector.init(env, KEY, num_envs=1), mon), KEY)[0]

    state = run(update, start(), 1, out=tmp_path, resume=True).state
    run(update, start() if warmed_up else state, 4, out=tmp_path, resume=True)
    results = logs.load_results(tmp_path)
    assert results[["l", "r", "time"]].to_numpy().tolist() == [[5, 10, 15]] * 3


def test_a_pool_starts_afresh_with_the_restored_params(tmp_path):
    def train(num_updates):
        parts = []

        def update(state, key):
            parts.append(pool.collect(state[0]))
            return (state[0] + 1, monitor.extend(state[1], parts[-1])), {}

        with actors.Pool([clocks(3), clocks(5)], obey, 1, KEY, num_steps=2, carry=0) as pool:
            run(update, (1, monitor.init(num_envs=2)), num_updates, out=tmp_path, resume=True)
        return join(parts)

    before, after = train(2), train(5)
    assert_exact(before, [3, 5], [1, 1, 1, 1])
    assert_exact(after, [3, 5], [3, 3, 3, 3, 4, 4])
    assert not set(before.obs[..., 3].flat) & set(after.obs[..., 3].flat)
    assert logs.load_results(tmp_path)["r"].tolist() == [3, 9, 16, 11]


def test_a_pool_that_the_run_does_not_use_leaves_its_resume_exact(tmp_path):
    update, fresh = walking()
    whole = run(update, fresh, 4, out=tmp_path / "whole").state
    with actors.Pool(clocks(3), obey, 1, KEY, num_steps=2, carry=0) as unrelated:
        for num_updates in (2, 4):
            state = run(update, fresh, num_updates, out=tmp_path / "cut", resume=True).state
        assert_exact(join([unrelated.collect(1)]), [3], [1, 1])
    assert_trees_close(state, whole)


def test_a_pool_beside_a_compiled_collector_joins_no_episodes(tmp_path):
    """The steps are made by hand, so they have no ids to tell the monitor of the pool's reset."""
    col = walking()[1][0]

    def train(num_updates):
        def update(state, key):
            steps = pool.collect(1)
            by_hand = Transition(None, None, steps.reward, steps.terminated, steps.truncated, None)
            return (state[0], monitor.extend(state[1], by_hand)), {}

        with actors.Pool(clocks(3), obey, 1, KEY, num_steps=2, carry=0) as pool:
            run(update, (col, monitor.init(num_envs=1)), num_updates, out=tmp_path, resume=True)

    for num_updates in (2, 4, 6):
        train(num_updates)
    assert logs.load_results(tmp_path)["l"].tolist() == [3, 3, 3]


def test_a_pool_that_was_warmed_up_goes_on_from_the_first_checkpoint(tmp_path):
    col = walking()[1][0]

    def train(num_updates):
        def update(state, key):
            return (state[0], monitor.extend(state[1], pool.collect(1))), {}

        with actors.Pool(clocks(3), obey, 1, KEY, num_steps=2, carry=0) as pool:
            state, _ = update((col, monitor.init(num_envs=1)), KEY)
            run(update, state, num_updates, out=tmp_path, resume=True)

    train(0)
    train(2)
    assert logs.load_results(tmp_path)["l"].tolist() == [3, 3]


class Nested(jaxroll.State):
    inner: dict


def holding_two_steps():
    """Every state that follows episodes, after two steps. The second ends the first episode."""
    no, x = jnp.zeros((2, 2), bool), jnp.ones((2, 2))
    steps = Transition(x, x, x, no.at[1, 0].set(True), no, x)
    example = jax.tree.map(lambda x: x[0, 0], steps)
    batch = episodes.init(example, max_steps=4, num_envs=2)
    for t in range(2):
        batch = episodes.add(batch, jax.tree.map(lambda x, t=t: x[t], steps))
    scaler = reward_scaler.apply(reward_scaler.init(num_envs=2), steps, gamma=1.0)[0]
    return Nested(
        {
            "monitor": monitor.extend(monitor.init(num_envs=2), steps),
            "replay": replay.extend(replay.init(example, capacity=8, num_envs=2), steps),
            "plain": replay.extend(replay.init(0.0, capacity=8, num_envs=2), x),
            "fifo": fifo.push(fifo.init(example, capacity=8, num_envs=2), steps),
            "rollout": rollout.extend(rollout.init(example, num_steps=4, num_envs=2), steps),
            "episodes": batch,
            "scaler": scaler,
        }
    )


@pytest.mark.parametrize("layout", ["plain", "vmapped", AxisType.Auto, AxisType.Explicit])
def test_every_state_ends_its_episodes(tmp_path, layout):
    if layout == "plain":
        fresh = jax.jit(holding_two_steps)()
    elif layout == "vmapped":
        fresh = jax.jit(jax.vmap(holding_two_steps, axis_size=3))()
    else:
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("env",), (layout,))
        fresh = sharding.create(holding_two_steps, mesh=mesh)
    for num_updates in (0, 1):
        state = run(lambda s, key: (s, {}), fresh, num_updates, out=tmp_path, resume=True).state
    for x, y in zip(*map(jax.tree.leaves, (state, fresh)), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)
    own = jax.device_get(state.inner)
    own = jax.tree.map(lambda x: x[2], own) if layout == "vmapped" else own
    held = (
        replay.contents(own["replay"]).data,
        fifo.pop(own["fifo"], length=2)[1].data,
        own["rollout"].steps,
        own["episodes"],
    )
    for steps in held:
        assert steps.terminated[:2].tolist() == [[False, False], [True, False]]
        assert steps.truncated[:2, 1].tolist() == [False, True] and not steps.truncated[2:].any()
    assert own["episodes"].complete.all()
    assert own["monitor"].running_length.tolist() == own["scaler"]._return.tolist() == [0, 0]
    assert replay.contents(own["plain"]).data[:2].tolist() == [[1, 1]] * 2
