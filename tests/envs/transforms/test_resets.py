"""`randomize` and `trials`."""

import functools

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers.purerl import LogWrapper
from hypothesis import given
from hypothesis import strategies as st

from jaxroll import checkpoint, collector, envs, logs, monitor, sharding
from jaxroll._core import platforms
from tests.envs.support import run, trace
from tests.support import assert_trees_close, at

KEY = jax.random.key(0)
N, T, LIMIT = 4, 12, 3


def see(state, params):
    return state, {**state, "slope": params["slope"]}


def ramp_reset(key, params):
    return see({"time": 0, "noise": jax.random.uniform(key, dtype=jnp.float32)}, params)


def ramp_step(key, state, action, params):
    state = {**state, "time": state["time"] + 1}
    return *see(state, params), params["slope"] + params["bonus"], action == 1, {"own": action}


def ramp():
    """Shows its time, its slope and a number drawn in its reset. Action 1 terminates."""
    params = {"slope": jnp.float32(-1), "bonus": jnp.float32(0)}
    space = envs.Discrete(2)
    return envs.from_functions(
        ramp_reset, ramp_step, max_steps=LIMIT, action_space=space, params=params
    )


def slope(key, low):
    return {"slope": low + jax.random.uniform(key, dtype=jnp.float32)}


def stop(chance, obs, key, carry):
    return jax.random.bernoulli(key, chance, carry.shape).astype(jnp.int32), carry, carry + 1


def start(env, key=KEY):
    return collector.init(env, key, num_envs=N, carry=0)


def play(col, env, chance=0.3, key=KEY, reset="lazy"):
    return collector.collect(col, env, stop, chance, key, num_steps=T, reset=reset)


# Outside `jit`, each call would trace the environment's functions again.
start_jitted = jax.jit(start)
play_jitted = jax.jit(play)


@functools.cache
def stages(name):
    env = STACKS[name][0]()
    return env, envs.randomize(env, slope, 10.0)


def two_stages(name, seed, chance):
    """Plays with slopes from [0, 1), then from [10, 11). Returns each environment's steps."""
    env, later = stages(name)
    keys = jax.random.split(jax.random.key(seed), 3)
    col, first = play_jitted(start_jitted(env, keys[0]), env, chance, keys[1])
    _, second = play_jitted(col, later, chance, keys[2])
    steps = jax.tree.map(lambda *x: np.concatenate(x), first, second)
    return [[at(steps, t, i) for t in range(2 * T)] for i in range(N)]


def assert_follows_the_model(steps, num_episodes, same_start):
    """Replays one environment in plain Python. Only the numbers drawn are read from the steps."""
    in_trials, drawn = "first" in steps[0].obs, []
    inner = (lambda obs: obs["obs"]) if in_trials else (lambda obs: obs)
    time = episode = carry = 0

    def seen():
        obs = {"time": time, "noise": noise, "slope": value}
        return {"obs": obs, "first": time == 0} if in_trials else obs

    for t, step in enumerate(steps):
        if carry == 0:
            noise, value = inner(step.obs)["noise"], inner(step.obs)["slope"]
            assert int(value) == (10 if t > T else 0)  # step T's start was drawn in stage one
            drawn += [noise, value]
        assert (step.obs, step.extras, step.reward) == (seen(), carry, value)
        assert step.info == {"own": step.action, "slope": value}
        time, carry = time + 1, carry + 1
        flags = (step.action == 1, time == LIMIT)
        if any(flags) and episode < num_episodes - 1:
            time, episode, flags = 0, episode + 1, (False, False)
            if not same_start:
                drawn.append(noise := inner(step.next_obs)["noise"])
        assert (step.next_obs, step.terminated, step.truncated) == (seen(), *flags)
        if any(flags):
            time = episode = carry = 0
    assert len(set(drawn)) == len(drawn)


STACKS = {
    "randomize": (lambda: envs.randomize(ramp(), slope, 0.0), 1, True),
    "trials over it": (
        lambda: envs.trials(envs.randomize(ramp(), slope, 0.0), num_episodes=3),
        3,
        True,
    ),
    "trials under it": (
        lambda: envs.randomize(envs.trials(ramp(), num_episodes=2, same_start=False), slope, 0.0),
        2,
        False,
    ),
}


@pytest.mark.parametrize("name", STACKS)
@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.3, 1.0]))
def test_episodes_keep_what_they_drew_when_the_settings_change(name, seed, chance):
    _, num_episodes, same_start = STACKS[name]
    assert stages(name)[0].max_steps == LIMIT * num_episodes
    for steps in two_stages(name, seed, chance):
        assert_follows_the_model(steps, num_episodes, same_start)


def test_every_kind_of_reset_draws_the_same():
    env = envs.randomize(ramp(), slope, 0.0)
    col = start_jitted(env, KEY)
    with platforms.forced("cuda"):  # which draws all starts before the loop
        ahead = play(col, env, reset="always")
    assert_trees_close(ahead, play_jitted(col, env, 0.3, KEY))


def test_new_settings_are_traced_by_the_same_code():
    def make(low):
        return envs.trials(envs.randomize(ramp(), slope, low), num_episodes=3)

    env, traces = make(0.0), []
    use = jax.jit(lambda env: traces.append(1) or start(env).obs["obs"]["slope"])
    changed = [env, make(5.0), envs.randomize(env, slope, jnp.float32(7))]
    assert [int(use(env)[0]) for env in changed] == [0, 5, 7] and len(traces) == 1


def test_what_was_drawn_is_logged_with_its_episode(tmp_path):
    env = envs.randomize(ramp(), slope, 0.0)
    steps = play_jitted(start_jitted(env, KEY), env, 0.3, KEY)[1]
    mon = monitor.init(num_envs=N, example=collector.example(env, stop, 0.0, carry=0))
    with logs.MonitorWriter(tmp_path) as writer:
        writer.write(monitor.drain(monitor.extend(mon, steps))[1])
    table = logs.load_results(tmp_path)
    assert len(table) == table["slope"].nunique() == steps.done.sum() and 1 in set(table["l"])
    np.testing.assert_allclose(table["r"], table["slope"] * table["l"], atol=1e-5)


def test_per_env_sets_the_settings_and_other_parameters_on_shards_and_in_checkpoints(tmp_path):
    env = envs.trials(envs.randomize(ramp(), slope, 0.0), num_episodes=3)
    env = envs.per_env(env, settings=10.0 * np.arange(N), bonus=[0.0, 0.0, 0.0, 100.0])
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("env",))

    def update(state, key):
        col, steps = play(*state, chance=1.0, key=key)
        return (col, state[1]), jax.lax.psum(steps.reward.astype(int).sum(), "env")

    state = sharding.create(lambda: (start(env), env), mesh=mesh)
    state, total = sharding.data_parallel(update, state, mesh=mesh)(state, KEY)
    assert state[0].obs["obs"]["slope"].astype(int).tolist() == [0, 10, 20, 30]
    assert total == T * 160
    checkpoint.save(tmp_path / "saved", state)
    assert_trees_close(
        checkpoint.restore(tmp_path / "saved", jax.tree.map(jnp.zeros_like, state)), state
    )


def test_a_group_shares_what_was_drawn():
    env = envs.randomize(ramp(), slope, 0.0)
    options = {"num_episodes": 6, "max_steps": 1, "carry": 0, "group_size": 2}
    drawn = collector.collect_episodes(env, stop, 0.5, KEY, **options).info["slope"][0]
    assert (drawn[::2] == drawn[1::2]).all() and len(np.unique(drawn)) == 3


def test_a_seed_names_a_start():
    env = envs.randomize(ramp(), lambda key, _: {"seed": jax.random.randint(key, (), 0, 2)})
    _, step = envs.step(envs.reset(env, KEY, num_envs=8), env, np.zeros(8, np.int32), KEY)
    noise = np.array([jax.random.uniform(jax.random.key(seed)) for seed in range(2)])
    assert_trees_close(step.obs["noise"], noise[step.info["seed"]])
    assert len(np.unique(step.info["seed"])) == 2


def limit_and_gravity(key, settings):
    limit = jax.random.randint(key, (), 1, 4)
    return {"max_steps_in_episode": limit, "g": 3.0 * limit.astype(float)}


def test_a_drawn_limit_truncates_in_a_wrapped_gymnax_environment():
    raw, params = gymnax.make("Pendulum-v1")
    env = envs.randomize(envs.from_gymnax(LogWrapper(raw), params), limit_and_gravity)
    _, steps = run(env)
    time = np.zeros(3)
    for t in range(8):
        time += 1
        np.testing.assert_array_equal(
            steps.truncated[t], time == steps.info["max_steps_in_episode"][t]
        )
        time[steps.truncated[t]] = 0
    assert len(np.unique(steps.info["g"])) == 3
    pull = 1.5 * steps.info["g"] * steps.obs[..., 1] + 3 * steps.action[..., 0]  # Pendulum's law
    np.testing.assert_allclose(steps.next_obs[..., 2], steps.obs[..., 2] + 0.05 * pull, atol=1e-4)

    assert env.max_steps is None and envs.trials(env, num_episodes=2).max_steps is None
    assert envs.time_limit(env, 3).max_steps == 3
    with pytest.raises(ValueError, match="no known time limit, so evaluate needs max_steps"):
        collector.evaluate(env, collector.random_policy(env), None, KEY, num_episodes=1)


def test_a_trial_of_endless_episodes_has_a_limit_that_fits():
    def limit(steps):
        env = envs.make("CartPole-v1", max_steps_in_episode=steps)
        return envs.trials(env, num_episodes=3).max_steps

    assert limit(2**31 - 1) == limit(jnp.int32(2**31 - 1)) == 2**31 - 2


def test_the_bounds_of_actions_are_drawn_only_under_a_fixed_space():
    def torque(key, settings):
        return {"max_torque": jax.random.uniform(key)}

    with pytest.raises(ValueError, match=r"randomize: .*action space.*rescale_action"):
        envs.randomize(envs.make("Pendulum-v1"), torque)
    env = envs.randomize(envs.rescale_action(envs.make("Pendulum-v1")), torque)
    assert env.max_steps == 200 and trace(env).info["max_torque"].shape == (3, 2)


@pytest.mark.parametrize("name", ["CartPole-v1", "Catch-bsuite"])  # in 64 and in 32 bits
def test_both_trace_with_x64(name):
    def limit(key, highest):
        return {"max_steps_in_episode": jax.random.randint(key, (), 1, highest)}

    with jax.enable_x64():
        env = envs.trials(envs.randomize(envs.make(name), limit, 9), num_episodes=2)
        assert trace(env).obs["first"].dtype == bool


def test_info_keys_choose_what_the_steps_carry():
    def both(key, settings):
        return {"slope": 1.0, "bonus": 2.0}

    assert trace(envs.randomize(ramp(), both, info_keys=["bonus"])).info.keys() == {"own", "bonus"}

    def with_info(info):
        step = lambda key, state, action, params: (0, 0, 0.0, False, info)  # noqa: E731
        options = {"params": ramp().params, "action_space": envs.Discrete(2)}
        return envs.from_functions(lambda key, params: (0, 0), step, **options)

    assert trace(envs.randomize(with_info(None), both, info_keys=())).info is None
    with pytest.raises(TypeError, match=r"randomize adds .* is a tuple.*info_keys=\(\)"):
        trace(envs.randomize(with_info((1, 2)), both))
    with pytest.raises(ValueError, match=r"randomize: .* entry 'slope' already"):
        trace(envs.randomize(with_info({"slope": 1}), both))


def drawing(**values):
    return lambda key, settings: values


def randomized():
    return envs.randomize(ramp(), slope, 0.0)


def on_host():
    return envs.from_gymnasium(gymnasium.make_vec("CartPole-v1", 2))


def sized():
    def reset(key, params):
        return 0, jnp.zeros(params["size"])

    return envs.from_functions(reset, ramp_step, params={"size": 2})


MISTAKES = {
    r"randomize draws \('size',\).* sets a shape": lambda: envs.reset(
        envs.randomize(sized(), drawing(size=3)), KEY
    ),
    "randomize: env must be of type Env": lambda: envs.randomize(slope, ramp()),
    "randomize: .*host.*gymnasium.Wrapper": lambda: envs.randomize(on_host(), slope),
    "randomize: sample must be a function": lambda: envs.randomize(ramp(), {"slope": 1.0}),
    r"(?s)randomize: .*sample\(key, settings\)": lambda: envs.randomize(ramp(), lambda key: {}),
    "randomize: sample must return a dict": lambda: envs.randomize(ramp(), lambda *_: 1.0),
    "randomize: .*Did you mean 'slope'": lambda: envs.randomize(ramp(), drawing(slop=1.0)),
    r"randomize: slope: expected shape \(\)": lambda: envs.randomize(
        ramp(), slope, np.ones(2, "f")
    ),
    "randomize: slope: expected an array": lambda: envs.randomize(ramp(), drawing(slope="steep")),
    "randomize: seed: expected dtype int32": lambda: envs.randomize(ramp(), drawing(seed=0.5)),
    "randomize: settings: expected an array": lambda: envs.randomize(ramp(), slope, "easy"),
    "randomize: 'own' is not drawn": lambda: envs.randomize(ramp(), slope, 0.0, info_keys=["own"]),
    "randomize: 'slope' is already set by per_env": lambda: envs.randomize(
        envs.per_env(ramp(), slope=[1.0]), slope, 0.0
    ),
    "randomize: 'slope' is already set by another": lambda: envs.randomize(
        randomized(), drawing(slope=1.0)
    ),
    "per_env: 'slope' is drawn by randomize": lambda: envs.per_env(randomized(), slope=[1.0]),
    "randomize: 'settings' is set by per_env": lambda: envs.randomize(
        envs.per_env(randomized(), settings=[1.0]), slope, 0.0
    ),
    "randomize: .*give new ones": lambda: envs.randomize(randomized(), slope),
    "randomize: .*with info_keys": lambda: envs.randomize(randomized(), slope, 0.0, info_keys=()),
    "randomize: the running episodes drew": lambda: jax.eval_shape(
        lambda: play(start(randomized()), envs.randomize(ramp(), drawing(bonus=1.0)))
    ),
    "trials: env must be of type Env": lambda: envs.trials(None, num_episodes=2),
    "trials: .*host.*gymnasium.Wrapper": lambda: envs.trials(on_host(), num_episodes=2),
    "trials: num_episodes must be at least 1": lambda: envs.trials(ramp(), num_episodes=0),
    "trials: .*draw 'slope' anew": lambda: envs.trials(
        randomized(), num_episodes=2, same_start=False
    ),
    "collector runs custom in TimeLimit, but env is custom in TimeLimit in Randomize": lambda: play(
        jax.eval_shape(start, ramp()), randomized()
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
