import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType

from jaxroll import actors, collector, envs, logs, monitor, replay, returns, sharding
from jaxroll.actors import _threads
from tests.actors.support import assert_exact, clocks, join, obey, pool_threads, vector
from tests.support import in_two_processes

KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not pool_threads()


def collect(vectors, calls=2, key=KEY, policy=obey, **options):
    with actors.Pool(vectors, policy, 0, key, **{"num_steps": 4} | options) as pool:
        return join([pool.collect(i + 1) for i in range(calls)])


@settings(max_examples=6)
@given(
    st.lists(st.lists(st.integers(1, 7), min_size=1, max_size=2), min_size=1, max_size=3),
    st.integers(1, 5),
    st.sampled_from([None, 0]),
)
def test_steps_are_exact_and_one_call_behind(lengths, num_steps, carry):
    steps = collect([clocks(*own) for own in lengths], 4, num_steps=num_steps, carry=carry)
    assert_exact(steps, np.concatenate(lengths), np.arange(4).repeat(num_steps))


def test_a_run_repeats_whichever_thread_is_slow():
    def run(slow, key=KEY):
        waits = [(lambda _: time.sleep(0.002)) if i == slow else None for i in range(2)]
        return collect([clocks(2, 3, on_step=wait) for wait in waits], 3, key)

    first, again, other = run(0), run(1), run(None, jax.random.PRNGKey(1))
    jax.tree.map(np.testing.assert_array_equal, first, again)
    for random in (lambda x: x.obs[..., 3], lambda x: x.extras["draw"]):
        assert len(np.unique([random(first), random(other)])) == 2 * 12 * 4


def test_actors_work_at_once_each_in_one_thread_and_then_wait():
    meeting = threading.Barrier(3, timeout=60)
    vectors = [vector(3, on_step=lambda _: meeting.wait()) for _ in range(2)]
    with actors.Pool(list(map(envs.from_gymnasium, vectors)), obey, 0, KEY, num_steps=2) as pool:
        for call in range(2):
            for _ in range(2):  # The caller is the learner, at work while both actors are.
                meeting.wait()
            time.sleep(0.05)
            assert [v.envs[0].steps for v in vectors] == [2 * call + 2] * 2
            pool.collect(0)
        meeting.wait(), meeting.wait()
    [first], [second] = (v.envs[0].threads for v in vectors)
    assert len({first, second, threading.current_thread()}) == 3


def test_returned_steps_are_not_kept():
    with actors.Pool([clocks(2), clocks(3)], obey, 0, KEY, num_steps=2) as pool:
        seen = [weakref.ref(pool.collect(0).obs) for _ in range(3)]
        assert [ref() for ref in seen[:-1]] == [None, None]


def test_params_may_be_donated_or_changed():
    bump, on_host = jax.jit(lambda x: x + 1, donate_argnums=0), np.zeros((), np.int32)
    params, parts = (jnp.int32(0), on_host), []

    def policy(params, obs, key):
        return obey(params[0] + params[1], obs, key)

    slow = clocks(3, on_step=lambda _: time.sleep(0.002))
    with actors.Pool(slow, policy, params, KEY, num_steps=2) as pool:
        for _ in range(3):
            params = bump(params[0]), np.add(on_host, 10, out=on_host)
            parts.append(pool.collect(params))
    assert_exact(join(parts), [3], [0, 0, 11, 11, 22, 22])


def test_the_carry_may_be_donated_or_changed():
    carry = jnp.int32(0), np.zeros((), np.int32)

    def policy(params, obs, key, carry):
        action, extras, *carry = obey(params, obs, key, *carry)
        return action, extras, tuple(carry)

    with actors.Pool(clocks(2), policy, 1, KEY, num_steps=3, carry=carry) as pool:
        carry[0].delete(), carry[1].fill(9)
        assert_exact(join([pool.collect(1), pool.collect(1)]), [2], [1] * 6)


def test_steps_suit_the_monitor_replay_and_vtrace():
    both = [clocks(n, info_keys=["time"]) for n in (2, 3)]
    example = collector.example(both[0], obey, 0)
    mon = monitor.init(num_envs=2, example=example)
    buf = replay.init(example, capacity=32, num_envs=2, compact=True, episode_capacity=16)
    with actors.Pool(both, obey, 1, KEY, num_steps=3) as pool:
        parts = [pool.collect(5), pool.collect(5)]
    for steps in parts:
        mon, buf = monitor.extend(mon, steps), replay.extend(buf, steps)
    _, records = monitor.drain(mon)
    assert records.episode_return[records.valid].tolist() == [2, 3, 6, 10, 15]
    stored = replay.get(buf, np.arange(12).reshape(6, 2)).data
    jax.tree.map(np.testing.assert_array_equal, stored, join(parts).replace(step_id=None))
    steps, zero = parts[1], jnp.zeros((3, 2))
    flags = steps.terminated, steps.truncated
    target, _ = returns.vtrace(steps.reward, zero, zero + 100, *flags, zero + 0, gamma=0.0)
    assert target.tolist() == [[5, 5]] * 3


def test_vectors_take_the_devices_in_turn():
    def where(params, obs, key):
        return jnp.zeros(len(obs), jnp.int32), None

    devices = jax.devices()[2:4]
    with actors.Pool(
        [clocks(2) for _ in range(3)], where, None, KEY, num_steps=1, devices=devices
    ) as pool:
        steps = pool.collect(None)
        keys = [member._loop.policy._key for member in pool._members]
    assert [key.device for key in keys] == [*devices, devices[0]]
    assert steps.obs.device == jax.devices()[0] and not steps.obs.committed


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_steps_arrive_split_for_data_parallel(kind):
    mesh = jax.sharding.Mesh(jax.devices()[4:6], ("env",), (kind,))
    state = sharding.create(lambda: (jnp.int32(1), monitor.init(num_envs=4)), mesh=mesh)

    def learn(state, key, steps):
        assert steps.reward.shape == (3, 2)
        total = jax.lax.psum(steps.reward.sum(), "env")
        return (state[0] + 1, monitor.extend(state[1], steps)), {"total": total}

    def policy(params, obs, key):
        action, extras = obey(params, obs, key)
        return action, {**extras, "key": jax.random.split(key, len(obs))}

    learn, totals = sharding.data_parallel(learn, state, mesh=mesh), []
    vectors, devices = [clocks(1), clocks(2, 3, 4)], jax.devices()[:2]
    with (
        jax.set_mesh(mesh),
        actors.Pool(vectors, policy, state[0], KEY, num_steps=3, devices=devices) as pool,
    ):
        for _ in range(3):
            steps = pool.collect(state[0])
            state, metrics = learn(state, jax.random.key(0), steps)
            totals.append(float(metrics["total"]))
    for x in jax.tree.leaves(steps):
        assert x.sharding.is_equivalent_to(jax.NamedSharding(mesh, jax.P(None, "env")), x.ndim)
    assert totals == [12, 12, 24]
    assert np.asarray(state[1].running_length).tolist() == [0, 1, 0, 1]


def test_a_mesh_may_be_given():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("model", "data"))
    with actors.Pool(clocks(1, 2), obey, 7, KEY, num_steps=3, mesh=mesh, axis_name="data") as pool:
        steps = pool.collect(0)
    assert steps.obs.sharding == jax.NamedSharding(mesh, jax.P(None, "data"))
    assert_exact(steps, [1, 2], [7] * 3)


def test_the_threads_follow_the_callers_x64():
    with jax.enable_x64():
        steps = collect([clocks(2), clocks(3)])
    assert steps.reward.dtype == steps.extras["draw"].dtype == np.float64


def test_steps_arrive_on_the_callers_default_device():
    device = jax.devices()[3]
    with jax.default_device(device), actors.Pool(clocks(2), obey, 0, KEY, num_steps=1) as pool:
        assert {x.device for x in jax.tree.leaves(pool.collect(0))} == {device}


def failing(env):
    if env.steps == 3:
        raise ZeroDivisionError("the simulator broke")


def test_an_error_reaches_the_caller_although_another_actor_is_busy():
    endless = clocks(5, on_step=lambda env: env.steps > 3 and time.sleep(0.01))
    pool = actors.Pool([endless, clocks(5, on_step=failing)], obey, 0, KEY, num_steps=10**5)
    with pytest.raises(ZeroDivisionError, match=r"(?s)broke.*jaxroll actor 1"):
        pool.collect(0)
    assert not pool_threads()
    with pytest.raises(ValueError, match="closed"):
        pool.collect(0)


def test_a_wrong_policy_is_named():
    with pytest.raises(TypeError, match=r"must return \(action, extras\)"):
        collect([clocks(2)], policy=lambda params, obs, key: obs[:, 0])


def test_an_error_after_the_last_collect_is_a_warning():
    pool = actors.Pool(clocks(5, on_step=failing), obey, 0, KEY, num_steps=2)
    pool.collect(0)
    pool._parts[0].exception(60)
    with pytest.warns(UserWarning, match="the simulator broke"):
        pool.close()
    pool.close()
    assert repr(pool) == "Pool(SyncVectorEnv, actors=1, num_envs=1, num_steps=2, closed)"


def test_ctrl_c_stops_every_thread():
    waiting = threading.Event()

    def interrupt(env):
        if env.steps == 1:
            waiting.wait(60), time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.001)

    pool = actors.Pool([clocks(5, on_step=interrupt), clocks(5)], obey, 0, KEY, num_steps=10**6)
    with pytest.raises(KeyboardInterrupt):
        waiting.set()
        pool.collect(0)
    assert not pool_threads()


def test_leaving_the_block_does_not_wait_for_an_environment_that_hangs(monkeypatch):
    monkeypatch.setattr(_threads, "_STOP_SECONDS", 0.05)
    entered, released = threading.Event(), threading.Event()
    env = clocks(2, on_step=lambda _: (entered.set(), released.wait(60)))
    with (
        pytest.warns(UserWarning, match="still .* in a step: .*actor 0"),
        actors.Pool(env, obey, 0, KEY, num_steps=9),
    ):
        entered.wait(60)
    with pytest.raises(ValueError, match="being stepped"):
        collector.init(env, KEY, num_envs=1)
    released.set()
    for thread in pool_threads():
        thread.join(60)


def test_a_forgotten_pool_stops(quick_gc):
    pool = actors.Pool(clocks(2), obey, 0, KEY, num_steps=2)
    pool.collect(0)
    del pool
    gc.collect()
    assert not pool_threads()


def test_nothing_else_may_step_a_pools_environments_until_it_closes():
    env = clocks(2, 3)
    col = collector.init(env, KEY, num_envs=2)
    with actors.Pool(env, obey, 0, KEY, num_steps=2):
        with pytest.raises(ValueError, match="out of date"):
            collector.collect(col, env, obey, 0, KEY, num_steps=1)
        with pytest.raises(ValueError, match=r"being stepped by an actors\.Pool"):
            collector.evaluate(env, obey, 0, KEY, num_episodes=2, max_steps=5)
        with pytest.raises(ValueError, match=r"being stepped by an actors\.Pool"):
            actors.Pool(env, obey, 0, KEY, num_steps=2)
    assert_exact(collect([env]), [2, 3], np.arange(2).repeat(4))


def test_a_call_from_compiled_code_is_refused():
    with actors.Pool(clocks(2), obey, 0, KEY, num_steps=1) as pool:
        with pytest.raises(TypeError, match="compile=False"):
            jax.jit(lambda: pool.collect(0))()
        assert_exact(pool.collect(0), [2], [0])


def running_ahead():
    wrapped = gymnasium.wrappers.vector.RecordEpisodeStatistics(vector(2))
    return [envs.from_gymnasium(wrapped, run_ahead=True)]


def cartpole():
    return envs.from_gymnasium(gymnasium.make_vec("CartPole-v1", 2))


def two_devices():
    return jax.sharding.Mesh(jax.devices()[:2], ("env",))


@pytest.mark.parametrize(
    ("vectors", "options", "message"),
    [
        (list, dict, "one or more Envs"),
        (lambda: [vector(2)], dict, r"envs\[0\] must be of type Env.*from_gymnasium"),
        (lambda: [envs.make("CartPole-v1")], dict, "is compiled"),
        (lambda: [clocks(2)] * 2, dict, r"envs\[1\] is given twice"),
        (lambda: [clocks(2), cartpole()], dict, r"envs\[1\] has the actions"),
        (lambda: [clocks(2), clocks(2, info_keys=["time"])], dict, r"envs\[1\] has the info"),
        (running_ahead, dict, "lag would grow"),
        (lambda: clocks(2), lambda: {"num_steps": 0}, "num_steps must be at least 1"),
        (lambda: clocks(2), lambda: {"key": 0}, "key must be a PRNG key"),
        (lambda: clocks(2), lambda: {"policy": None}, "policy must be a function"),
        (lambda: clocks(2), lambda: {"devices": ["cpu"]}, "list of JAX devices"),
        (lambda: clocks(2), lambda: {"mesh": two_devices()}, "do not divide among 2 devices"),
        (lambda: clocks(2), lambda: {"mesh": two_devices(), "axis_name": "x"}, "no axis 'x'"),
    ],
)
def test_mistakes_are_named(vectors, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        collect(vectors(), **options())


@pytest.mark.slow
def test_python_exits_with_a_pool_at_work():
    program = (
        "import jax, time; from jaxroll import actors; from tests.actors.support import *;"
        "pool = actors.Pool(clocks(2), obey, 0, jax.random.key(0), num_steps=10**6); time.sleep(2)"
    )
    command, root = [sys.executable, "-W", "error", "-c", program], Path(__file__).parents[2]
    assert subprocess.run(command, cwd=root, timeout=120, check=False).returncode == 0


@pytest.mark.slow
def test_two_processes_learn_resume_and_fail_together(tmp_path, loopback_only):
    found = in_two_processes("tests.actors.two_processes", tmp_path, loopback_only)
    assert not set(found[0].pop("draws")) & set(found[1].pop("draws"))
    assert [own.pop("error") for own in found] == ["RuntimeError", "ZeroDivisionError"]
    # An update has 12 steps. Their actions are 1, 1 and 2, and after resuming 4 and 4.
    expected = {"totals": [12, 12, 24, 48, 48], "shape": [3, 4], "unequal": "ValueError"}
    assert found == [expected] * 2
    lengths = logs.load_results(tmp_path)["l"].value_counts().to_dict()
    assert lengths == {n: 9 // n + 6 // n for n in (2, 3, 4, 5)}
