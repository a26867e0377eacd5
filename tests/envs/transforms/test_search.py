"""Searching from the state that `with_state` shows, and the recipes of docs/search.md."""

import functools
import pickle

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import mctx
import numpy as np
import pytest
from gymnax.wrappers.purerl import LogWrapper

import jaxroll
from jaxroll import (
    checkpoint,
    collector,
    debug,
    envs,
    normalizer,
    replay,
    rollout,
    sharding,
)
from tests.envs.support import numpy_rules
from tests.recipes import recipe
from tests.support import assert_trees_close, at, random_steps, walk

KEY = jax.random.key(0)
SPEEDS = np.array([1.0, 2.0, 3.0, 4.0], np.float32)
GOAL, LIMIT = 9.0, 4


def _race_reset(key, params):
    start = jax.random.randint(key, (), 0, 3).astype(jnp.float32)
    return start, start


def _race_step(key, position, action, params):
    position += params["speed"] * (1.0 + action.astype(jnp.float32).sum())
    return position, position, position, position >= GOAL, {"speed": params["speed"]}


def race(action_space=envs.Discrete(2)):  # noqa: B008
    """Moves by `speed * (1 + action)` up to GOAL, and is rewarded its position."""
    params = {"speed": jnp.float32(0.5)}
    return envs.from_functions(_race_reset, _race_step, action_space=action_space, params=params)


def draw_speed(key, settings):
    return {"speed": jax.random.randint(key, (), 1, 5).astype(jnp.float32)}


def limited():
    return envs.time_limit(race(), LIMIT)


def outcome(step):
    return step.reward, step.terminated, step.truncated, step.info["speed"]


def foresee(env):
    """A policy whose extras are what its action will bring about, by stepping `env`."""

    def policy(params, obs, key):
        action = jax.random.randint(key, obs["obs"].shape, 0, 2, jnp.int32)
        return action, outcome(envs.step(obs["state"], env, action, key)[1])

    return policy


def varied():
    return envs.with_state(envs.per_env(limited(), speed=SPEEDS))


def play(env, policy):
    def run(key):
        col = collector.init(env, key, num_envs=4)
        return collector.collect(col, env, policy, None, key, num_steps=12)

    return jax.jit(run)(KEY)


@functools.cache
def collected():
    return play(varied(), foresee(varied()))


def test_what_is_varied_further_out_holds_in_the_search():
    env = envs.randomize(envs.with_state(limited()), draw_speed, info_keys=())
    _, steps = play(envs.per_env(env, max_steps=[1, 2, 3, 5]), foresee(limited()))
    assert_trees_close(steps.extras, outcome(steps))
    assert len(np.unique(steps.info["speed"])) == 4 and steps.truncated[:, 0].all()


def test_the_state_is_live_at_every_step_and_final_in_next_obs():
    col, steps = jax.device_get(collected())
    assert (steps.terminated & ~steps.truncated).any() and steps.truncated[:-1].any()
    assert_trees_close(steps.extras, outcome(steps))
    after = steps.obs["obs"] + SPEEDS * (1 + steps.action)
    for obs, position in (steps.obs, steps.obs["obs"]), (steps.next_obs, after):
        assert_trees_close((obs["state"].raw, obs["state"].obs), (position, position))
    jaxroll.check((col, steps))


def test_the_other_ways_to_collect_show_it_too():
    env = envs.with_state(envs.randomize(limited(), draw_speed, info_keys=()))

    def critic(params, obs):
        return obs["state"].raw

    def policy(params, obs, key):  # takes the long stride, unless that would reach the goal
        long = jnp.ones(len(obs["obs"]), jnp.int32)
        return long * ~envs.step(obs["state"], env, long, key)[1].terminated, None

    @jax.jit
    def run(key):
        col = collector.reset(collector.init(env, key, num_envs=8), env, jax.random.fold_in(key, 1))
        return (
            collector.collect_with_values(col, env, policy, critic, None, key, num_steps=9)[1:],
            collector.collect_episodes(env, policy, None, key, num_episodes=8, max_steps=LIMIT),
            collector.evaluate(env, policy, None, key, num_episodes=8),
        )

    with jax.numpy_dtype_promotion("standard"):
        (steps, value, next_value), games, records = jax.device_get(run(KEY))
    going = ~steps.terminated
    assert np.array_equal(steps.action, steps.obs["obs"] + 2 * steps.info["speed"] < GOAL)
    assert_trees_close((value, next_value[going]), (steps.obs["obs"], steps.next_obs["obs"][going]))
    for i, speed in enumerate(games.info["speed"][0]):
        path = [games.obs["obs"][0, i]]
        while path[-1] < GOAL and len(path) <= LIMIT:
            path.append(path[-1] + speed * (2 if path[-1] + 2 * speed < GOAL else 1))
        assert games.obs["state"].raw[: len(path), i].tolist() == path
        assert records.episode_return[i] == sum(path[1:])


def test_states_keep_their_own_parameters_when_repeated_reordered_or_vmapped():
    env = varied()
    state = envs.reset(env, KEY, num_envs=4).obs["state"]

    def speed(state, env=env):
        return envs.step(state, env, jnp.zeros_like(state.raw, jnp.int32), KEY)[0].raw - state.raw

    @jax.jit
    def speeds(state):
        repeated = jax.tree.map(lambda x: jnp.repeat(x, 3, 0), state)
        backwards = jax.tree.map(lambda x: x[::-1], state)
        others = envs.per_env(limited(), max_steps=[1, 1, 2, 2])  # which the states do not set
        cut = envs.step(state, others, jnp.zeros(4, jnp.int32), KEY)[1].truncated
        return speed(repeated), speed(backwards), jax.vmap(speed)(state), speed(state, others), cut

    expected = (SPEEDS.repeat(3), SPEEDS[::-1], SPEEDS, SPEEDS, np.arange(4) < 2)
    assert_trees_close(speeds(state), expected)


def test_a_search_stays_at_the_end_of_its_episode():
    _, steps = collected()
    state = jax.tree.map(lambda x: x.reshape(-1), steps.next_obs["state"])
    after, step = envs.step(state, varied(), jnp.ones(48, jnp.int32), KEY)
    after, step, state, steps = jax.device_get((after, step, state, steps))
    done = steps.done.ravel()
    assert_trees_close(at(after, done), at(state, done))
    flags = steps.terminated.ravel(), steps.truncated.ravel()
    assert_trees_close(at(outcome(step), done), at((np.zeros(48), *flags, np.zeros(48)), done))
    assert (step.reward[~done] > 0).all()


def test_nan_past_the_end_does_not_reach_the_gradient_of_a_plan():
    def step(key, x, action):
        x = jnp.sqrt(x) * action
        return x, x, x, x < 0, None

    env = envs.with_state(envs.from_functions(lambda key: (4.0, 4.0), step))

    def total(action):
        state, first = envs.step(envs.reset(env, KEY).obs["state"], env, action, KEY)
        return first.reward + envs.step(state, env, action, KEY)[1].reward

    assert jax.jit(jax.value_and_grad(total))(-1.0) == (-2.0, 2.0)


def test_a_search_computes_no_reset():
    def operations(env):
        state = jax.eval_shape(lambda: envs.reset(envs.with_state(env), KEY).obs["state"])
        return jax.jit(lambda x: envs.step(x, env, 1, KEY)).lower(state).as_text()

    assert "uniform" in jax.jit(lambda key: envs.reset(walk(), key)).lower(KEY).as_text()
    wrapped = envs.from_gymnax(LogWrapper(gymnax.make("CartPole-v1")[0]))  # which resets itself
    assert "uniform" not in operations(walk()) + operations(wrapped)


def test_transforms_on_either_side():
    def rename(obs):
        return {"x": obs["obs"], "simulator": obs["state"]}

    inner = envs.with_previous(envs.stack_frames(envs.repeat_action(limited(), 2), 2))
    env = envs.trials(envs.map_obs(envs.with_state(inner), rename), num_episodes=2)
    env = envs.stack_frames(env, 2, axis={"first": 0, "obs": None})

    def policy(params, obs, key):
        action, _ = collector.random_policy(env)(None, obs, key)
        return action, envs.step(obs["obs"]["simulator"], inner, action, key)[1]

    steps = jax.device_get(play(env, policy)[1])
    restarts = steps.next_obs["first"][..., -1]
    assert restarts.any() and np.array_equal(steps.extras.done, restarts | steps.done)
    assert np.array_equal(steps.extras.reward, steps.reward)
    assert_trees_close(
        at(steps.extras.next_obs, ~restarts), at(steps.next_obs["obs"]["x"], ~restarts)
    )


def test_stored_states_are_searched_again(tmp_path):
    env = varied()
    col, steps = collected()
    example = collector.example(env, foresee(env), None)

    @jax.jit
    def store(steps):
        buf = replay.extend(replay.init(example, capacity=48, num_envs=4, compact=True), steps)
        norm = normalizer.init(example.obs)
        return buf, rollout.from_steps(steps), normalizer.update(norm, steps.obs)

    @jax.jit
    def again(buf, norm):
        old = replay.sample(buf, KEY, 16).data
        state = normalizer.apply(norm, old.obs)["state"]
        return outcome(envs.step(state, env, old.action, KEY)[1]), outcome(old)

    states = (col, *store(steps))
    jaxroll.check(states)
    checkpoint.save(tmp_path / "run", states)
    restored = checkpoint.restore(tmp_path / "run", states)
    assert_trees_close(restored, states)
    assert_trees_close(pickle.loads(pickle.dumps(col)), col)
    assert_trees_close(*again(restored[1], restored[3]))
    assert all(map(repr, restored))


def test_each_shard_searches_with_its_own_parameters():
    env = varied()

    def update(state, key):
        col, steps = collector.collect(*state, foresee(env), None, key, num_steps=6)
        error = abs(steps.extras[0] - steps.reward).sum()
        return (col, state[1]), {"error": jax.lax.psum(error, "env")}

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("env",))
    state = sharding.create(lambda key: (collector.init(env, key, num_envs=4), env), KEY, mesh=mesh)
    assert sharding.data_parallel(update, state, mesh=mesh)(state, KEY)[1]["error"] == 0


def step_with(env, change=lambda state: state):
    state = envs.reset(envs.with_state(limited()), KEY).obs["state"]
    return envs.step(change(state), env, 0, KEY)


def as_floats(state):
    return jax.tree.map(lambda x: x.astype(float), state)


def vary_later():
    state = envs.reset(envs.with_state(limited()), KEY, num_envs=4)
    return envs.step(state, varied(), jnp.zeros(4, jnp.int32), KEY)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: step_with(envs.time_limit(envs.with_state(limited()), 2)), "with_state last"),
        (lambda: step_with(race()), "state is of custom in TimeLimit, but env is custom"),
        (lambda: step_with(None), "env must be"),
        (lambda: step_with(limited(), as_floats), "cast or scaled"),
        (vary_later, r"began with .* \[\], but env varies \['speed'\]|per_env"),
        (
            lambda: envs.reset(envs.stack_frames(envs.with_state(race()), 2), KEY),
            r"obs\['state'\] is an EnvState",
        ),
        (
            lambda: envs.with_state(envs.from_gymnasium(gymnasium.make_vec("CartPole-v1", 2))),
            "on the host.*needs a compiled environment",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(call)


def test_mppi_recipe():
    env = envs.with_state(
        envs.per_env(envs.time_limit(race(envs.Box(-1, 1, (1,))), 3), speed=SPEEDS)
    )
    plan = np.linspace(-0.5, 0.5, 20, dtype=np.float32).reshape(4, 5, 1)
    obs = envs.reset(env, KEY, num_envs=4).obs
    action, _, carry = jax.jit(recipe("search.md", "mppi", env=env))(2.0, obs, KEY, plan)

    plans = np.clip(
        plan + np.asarray(jax.random.normal(jax.random.split(KEY)[0], (64, 4, 5, 1))), -1, 1
    )
    totals = np.zeros((64, 4))
    for k, i in np.ndindex(totals.shape):
        position = float(obs["obs"][i])
        for push in plans[k, i, :3, 0]:
            position += SPEEDS[i] * (1 + push)
            totals[k, i] += position
            if position >= GOAL:
                break
    weights = np.exp(totals / 2) / np.exp(totals / 2).sum(0)
    best = (weights[..., None, None] * plans).sum(0)
    shifted = np.concatenate([best[:, 1:], np.zeros((4, 1, 1))], 1)
    assert_trees_close((action, carry), (best[:, 0], shifted), 1e-4)


def nim(max_steps):
    """Players take 1 or 2 of up to 5 stones, and who takes the last one wins."""

    def observe(stones, player):
        mask = jnp.array([True, stones >= 2])
        return (stones, player), {"obs": stones, "player": player, "action_mask": mask}

    def reset(key):
        return observe(jax.random.randint(key, (), 1, 6, jnp.int32), jnp.int32(0))

    def step(key, state, action):
        stones = state[0] - 1 - action
        reward = jnp.where(stones <= 0, jnp.where(jnp.arange(2) == state[1], 1.0, -1.0), 0.0)
        return *observe(stones, 1 - state[1]), reward, stones <= 0, None

    env = envs.from_functions(reset, step, max_steps=max_steps, action_space=envs.Discrete(2))
    return envs.with_state(env)


def searching(env, network):
    expand = recipe("search.md", "expand", env=env, network=network, mctx=mctx)
    return expand, recipe("search.md", "search", expand=jax.jit(expand), network=network, mctx=mctx)


def knows_nothing(params, obs):
    return jnp.zeros(obs["action_mask"].shape), jnp.zeros(obs["player"].shape)


@pytest.mark.slow
def test_mctx_recipe_plays_nim_perfectly():
    env = nim(9)
    _, search = searching(env, knows_nothing)
    with numpy_rules():
        steps = jax.device_get(play(env, search)[1])
    stones = steps.obs["obs"]["obs"]
    winning = stones % 3 > 0
    assert set(stones.ravel()) == {1, 2, 3, 4, 5} and steps.terminated[:-1].any(0).all()
    assert np.array_equal(steps.action[winning] + 1, stones[winning] % 3)
    assert (steps.extras["policy"][stones == 1] == [1, 0]).all()


@pytest.mark.slow
def test_mctx_recipe_on_two_devices():
    env = nim(9)
    policy = recipe("search.md", "sharded_search", search=searching(env, knows_nothing)[1])

    def update(col, key):
        col, steps = collector.collect(col, env, policy, None, key, num_steps=3)
        stones = steps.obs["obs"]["obs"]
        blunders = ((stones % 3 > 0) & (steps.action + 1 != stones % 3)).sum()
        value = steps.extras["value"]
        means = jax.lax.pmean(value.mean(), "env"), jaxroll.stats.moments(value)[0]
        return col, (jax.lax.psum(blunders, "env"), *means)

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("env",))
    with numpy_rules():
        col = sharding.create(lambda key: collector.init(env, key, num_envs=8), KEY, mesh=mesh)
        blunders, mean, pooled = sharding.data_parallel(update, col, mesh=mesh)(col, KEY)[1]
    assert blunders == 0
    assert_trees_close(pooled, mean, 1e-6)


def test_mctx_recipe_bootstraps_at_a_time_limit_but_not_at_a_termination():
    def network(params, obs):
        return jnp.zeros(obs["action_mask"].shape), 0.25 + obs["obs"].astype(jnp.float32)

    expand, _ = searching(nim(2), network)
    expand = jax.jit(functools.partial(expand, None, KEY, jnp.zeros(48, jnp.int32), gamma=0.5))
    state = envs.reset(nim(2), KEY, num_envs=48).obs["state"]
    stones = np.asarray(state.obs["obs"])
    assert {1, 2, 3} <= set(stones)
    first, state = expand(state)
    second, _ = expand(state)
    assert_trees_close((first.reward, first.discount), (stones == 1, (stones > 1) * -0.5))
    assert np.array_equal(first.prior_logits[:, 1] < -1e8, stones < 3)
    reward = np.select([stones == 1, stones == 2], [0, 1], -0.5 * (0.25 + stones - 2))
    assert_trees_close((second.reward, second.discount), (reward, np.zeros(48)))


def muzero_buffer():
    rng = np.random.default_rng(0)
    steps = random_steps(0, (30, 3), end_rate=0.1)
    extras = {"policy": rng.dirichlet([1, 1], (30, 3)), "value": rng.normal(size=(30, 3))}
    steps = steps.replace(extras=jax.tree.map(np.float32, extras))
    return steps, replay.extend(replay.init(at(steps, 0, 0), capacity=120, num_envs=3), steps)


def test_muzero_recipe():
    (steps, buf), unroll, n = muzero_buffer(), 3, 4

    @jax.jit
    def sample(buf):
        batch = replay.sample_sequences(buf, KEY, 600, length=unroll + 1 + n, pad=True)
        targets = recipe("search.md", "muzero_targets")
        gamma = jnp.where(batch.data.obs[..., 1] > 0, 0.9, -0.9)  # as where the turn passes
        return batch.index, targets(batch, batch.data.next_obs[..., 0], KEY, n=n, gamma=gamma)

    def is_last(t, i):
        return steps.terminated[t, i] or steps.truncated[t, i] or t == 29

    def value(t, i, left):
        gamma = 0.9 if steps.obs[t, i, 1] > 0 else -0.9
        if is_last(t, i):
            return steps.reward[t, i] + gamma * steps.next_obs[t, i, 0] * ~steps.terminated[t, i]
        later = value(t + 1, i, left - 1) if left > 1 else steps.extras["value"][t + 1, i]
        return steps.reward[t, i] + gamma * later

    index, targets = jax.device_get(sample(buf))
    assert len(set(index)) == 90 and len(targets["mask"]) == unroll + 1
    for start, b in zip(*np.unique(index, return_index=True), strict=True):
        first, i = divmod(start, 3)
        end = next(t for t in range(first, 30) if is_last(t, i))
        for k, t in enumerate(range(first, first + unroll + 1)):
            got = at(targets, k, b)
            if t <= end:
                step = at(steps, t, i)
                expected = {"action": step.action, "reward": step.reward, "mask": True}
                expected |= {"value": value(t, i, n), "policy": step.extras["policy"]}
            else:
                assert got.pop("action") in (0, 1)
                expected = {"reward": 0, "value": 0, "policy": np.zeros(2)}
                expected["mask"] = steps.terminated[end, i]
            assert_trees_close(got, expected, 1e-5)


def test_reanalysis_recipe(default_code_generator):
    steps, buf = muzero_buffer()

    def search(scale, obs, key):
        return None, {"policy": scale * obs, "value": scale * obs[:, 0]}

    def update(buf):
        return recipe("search.md", "reanalyse")(buf, search, 2.0, KEY, 40)

    debug.assert_in_place(update, buf)
    chosen = np.isin(np.arange(90), replay.sample(buf, jax.random.split(KEY)[0], 40).index)
    chosen = chosen.reshape(30, 3)
    expected = {
        "policy": np.where(chosen[..., None], 2 * steps.obs, steps.extras["policy"]),
        "value": np.where(chosen, 2 * steps.obs[..., 0], steps.extras["value"]),
    }
    stored = at(jax.device_get(replay.contents(jax.jit(update)(buf)).data), slice(30))
    assert_trees_close((stored.extras, stored.reward), (expected, steps.reward))
