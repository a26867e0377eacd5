"""Takes every state through JAX's transformations and settings. A new state adds a case here."""

import functools
import inspect
import os
import pickle
import subprocess
import sys

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest

import jaxroll
from jaxroll import (
    collector,
    envs,
    episodes,
    fifo,
    monitor,
    normalizer,
    replay,
    reward_scaler,
    rollout,
)
from tests.support import assert_trees_close, at, stop_with_chance, walk

N = 2


def make_step(key):
    """A step with nested and narrow leaves, a typed key, and a reward for each of two agents."""
    x = jax.random.uniform(key, (N, 4), jnp.float32)
    obs = {"pixels": (x * 255).astype(jnp.uint8), "rest": (x[:, 0].astype(jnp.bfloat16),)}
    extras = jax.random.split(jax.random.key(0), N)
    flags = x[:, 0] < 0.3, x[:, 1] < 0.3
    return jaxroll.Transition(obs, x[:, 2], x[:, 2:], *flags, obs, extras, {"x": x[:, 3]})


@jax.jit
def example():
    """Under a transformation, `init` gets this traced."""
    return at(make_step(jax.random.key(0)), 0)


def use_rollout(buf, key):
    buf = rollout.add(buf, make_step(key))
    done = rollout.finish(
        buf,
        buf.steps.reward,
        lambda s: s.reward + jax.tree.leaves(s.next_obs)[0].sum().astype(s.reward.dtype),
        gamma=0.9,
        lam=0.8,
    )
    return buf, rollout.minibatches(done, key, num_minibatches=2)


def use_replay(buf, key):
    buf = replay.add(buf, make_step(key))
    batch = replay.sample_n_step(buf, key, 3, n=2, gamma=0.9)
    return replay.update_priorities(buf, batch.index, batch.data.action), batch.data


def use_sequences(buf, key):
    buf = replay.add(buf, make_step(key))
    batch = replay.sample_sequences(buf, key, 3, length=2, within_episode=True, pad=True)
    buf = replay.overwrite(buf, batch.step_index, {"action": -batch.data.action})
    goals = replay.sample_goals(buf, key, batch.index, fields="next_obs")
    return replay.update_priorities(buf, batch.index, batch.data.action[0]), goals.data


def use_fifo(q, key):
    q = fifo.push(q, jax.tree.map(lambda x: x[None], make_step(key)))
    return fifo.pop(q, length=2, mask=q.size >= 2 * N)


def use_monitor(mon, key):
    mon, records = monitor.drain(monitor.add(mon, make_step(key)))
    return mon, (records, monitor.summary(mon), monitor.per_env(mon))


def use_normalizer(state, key):
    obs = make_step(key).obs
    return normalizer.update(state, obs), normalizer.apply(state, obs)


def use_collector(col, key):
    return collector.collect(col, walk(), stop_with_chance, 0.3, key, num_steps=2, reset="lazy")


def transformed():
    env = envs.with_previous(envs.stack_frames(envs.time_limit(walk(), 2), 2))
    return envs.trials(envs.repeat_action(env, 2), num_episodes=2)


SEQUENCES = {"sequence_length": 2, "period": 2, "track_episodes": True, "priority_exponent": 0.5}
# After a hyphen come options that give a state other parts.
CASES = {
    "Collector": (lambda: collector.init(walk(), jax.random.key(0), num_envs=N), use_collector),
    "Collector-transforms-stagger": (
        lambda: collector.init(transformed(), jax.random.key(0), num_envs=N, stagger=True),
        lambda col, key: collector.collect(
            col, transformed(), collector.random_policy(transformed()), None, key, num_steps=2
        ),
    ),
    "EnvState": (
        lambda: envs.reset(walk(), jax.random.key(0), num_envs=N),
        lambda state, key: envs.step(state, walk(), jnp.arange(N, dtype=jnp.int32), key),
    ),
    "Rollout": (lambda: rollout.init(example(), num_steps=4, num_envs=N), use_rollout),
    "Replay": (
        lambda: replay.init(example(), capacity=4, num_envs=N, priority_exponent=0.5),
        use_replay,
    ),
    "Replay-sequences": (
        lambda: replay.init(example(), capacity=8, num_envs=N, **SEQUENCES),
        use_sequences,
    ),
    "Fifo": (lambda: fifo.init(example(), capacity=4, num_envs=N), use_fifo),
    "Episodes": (
        lambda: episodes.init(example(), max_steps=2, num_envs=N),
        lambda batch, key: (episodes.add(batch, make_step(key)), batch.episode_return),
    ),
    "Monitor": (
        lambda: monitor.init(num_envs=N, capacity=4, per_env=2, example=example()),
        use_monitor,
    ),
    "Monitor-reduce": (
        lambda: monitor.init(
            num_envs=N, capacity=4, per_env=2, example=example(), reduce="sum", logged_return="mean"
        ),
        use_monitor,
    ),
    "Normalizer": (lambda: normalizer.init(example().obs), use_normalizer),
    "RewardScaler": (
        lambda: reward_scaler.init(num_envs=N, example=example()),
        lambda state, key: reward_scaler.apply(state, make_step(key), gamma=0.9),
    ),
}
every_state = pytest.mark.parametrize("name", CASES)


def keys(seed=0):
    return jax.random.split(jax.random.key(seed), 3)


def as_floats(tree):
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, tree)


def assert_same(a, b):
    assert_trees_close(as_floats(a), as_floats(b), 1e-4)


@functools.cache
def fresh(name):
    return CASES[name][0]()


@functools.cache
def stepped(name):
    """Three updates in a Python loop: the final state, the last output and the trace count."""
    _, use = CASES[name]
    traces = []
    update = jax.jit(lambda state, key: (traces.append(1), use(state, key))[1])
    state = fresh(name)
    for key in keys():
        state, output = update(state, key)
    return state, output, len(traces)


@every_state
def test_traces_once_and_counts_no_fault(name):
    state, _, traces = stepped(name)
    assert traces == 1
    assert jax.tree.structure(state) == jax.tree.structure(fresh(name))
    jaxroll.check(state)


@every_state
def test_vmapped_scans_on_raw_keys_equal_the_loop(name):
    init, use = CASES[name]
    raw = jax.random.key_data(jnp.stack([keys(1), keys(0)]))
    run = jax.jit(jax.vmap(lambda ks: jax.lax.scan(use, init(), ks)))
    states, outputs = jax.device_get(run(raw))
    assert_same((at(states, 1), at(outputs, 1, -1)), stepped(name)[:2])
    assert states._settings() == fresh(name)._settings()


@pytest.mark.usefixtures("both_sides")
@every_state
def test_x64_keeps_types_and_values(name):
    init, use = CASES[name]
    with jax.enable_x64(True):
        state, _ = jax.jit(lambda ks: jax.lax.scan(use, init(), ks))(keys())
    expected = stepped(name)[0]
    assert [x.dtype for x in jax.tree.leaves(state)] == [x.dtype for x in jax.tree.leaves(expected)]
    if not name.startswith(("Collector", "Replay")):  # these draw other random numbers under x64
        assert_same(state, expected)


@every_state
def test_pickles_and_is_frozen(name):
    state = stepped(name)[0]
    assert_same(pickle.loads(pickle.dumps(state)), state)
    assert all(field.startswith("_") for field in vars(state))
    with pytest.raises(AttributeError):
        setattr(state, next(iter(vars(state))), None)


def donates(use, state):
    """Whether any call within `use` donates. Only a jaxpr shows that: an outer jit drops it."""

    def within(jaxpr):
        here = any(any(eqn.params.get("donated_invars", ())) for eqn in jaxpr.eqns)
        return here or any(map(within, jax.extend.core.subjaxprs(jaxpr)))

    return within(jax.make_jaxpr(use)(state, keys()[0]).jaxpr)


def test_donation_is_seen_in_any_argument_and_at_any_depth():
    inner = jax.jit(lambda key, x: x + 1, donate_argnums=1)
    assert donates(jax.jit(lambda x, key: inner(key, x)), jnp.ones(2))


@every_state
def test_can_be_donated_and_is_not_unless_asked(name):
    _, use = CASES[name]
    leaves = jax.tree.leaves(fresh(name))
    assert len({x.unsafe_buffer_pointer() for x in leaves}) == len(leaves)
    assert not donates(use, fresh(name))
    assert donates(jax.jit(use, donate_argnums=0), fresh(name))


@every_state
def test_shows_one_short_line_and_a_table(name):
    state, traced = stepped(name)[0], []
    jax.eval_shape(lambda s: traced.append(repr(s)), state)
    assert traced == [repr(state)]
    assert repr(state).startswith(name.partition("-")[0])
    assert "\n" not in repr(state) and len(repr(state)) < 250
    assert "<table" in state._repr_html_()


def test_every_public_state_has_a_case():
    modules = [x for name in jaxroll.__all__ if inspect.ismodule(x := getattr(jaxroll, name))]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    states = {x.__name__ for x in public if isinstance(x, type) and issubclass(x, jaxroll.State)}
    assert states - {"Env", "State"} == {name.partition("-")[0] for name in CASES}


def test_check_refuses_tracers():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(jaxroll.check)(normalizer.init(np.zeros(2)))


def test_importing_is_light():
    program = """
import sys, jaxroll, jax._src.xla_bridge as bridge
for name in jaxroll.__all__:
    if name not in ("plot", "compare"):  # All their functions need matplotlib or pandas.
        getattr(jaxroll, name)
heavy = {"gymnax", "pandas", "matplotlib", "orbax.checkpoint"}
print(sorted(heavy & set(sys.modules)), bridge.backends_are_initialized())
"""
    out = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert out.stdout == "[] False\n", out.stderr


def test_gymnax_comes_without_seaborn_and_still_draws():
    program = """
import sys, jax, jaxroll
env = jaxroll.envs.make("Pong-misc")
print("seaborn" in sys.modules)
pong, params = sys.modules["gymnax"].make("Pong-misc")
image = pong.render(pong.reset(jax.random.key(0), params)[1], params)
print(len(image.axes.images), sys.modules["seaborn"].__file__.endswith("__init__.py"))
"""
    variables = os.environ | {"MPLBACKEND": "Agg"}
    out = subprocess.run([sys.executable, "-c", program], capture_output=True, env=variables)
    assert out.stdout.split() == [b"False", b"1", b"True"], out.stderr
