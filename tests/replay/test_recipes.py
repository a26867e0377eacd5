"""The recipes of docs/agents.md against Python loops."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll import collector, envs, replay
from tests.recipes import recipe
from tests.support import assert_trees_close, at, random_steps

KEY = jax.random.key(0)


def rows_as_dreamer_records_them(steps):
    """One environment's rows, and where the one after each step's `obs` is."""
    rows, after = [], []

    def record(obs, index, led=None):
        last = led is not None and bool(led.terminated or led.truncated)
        terminal = led is not None and bool(led.terminated)
        row = {"obs": obs, "is_first": led is None, "is_last": last, "is_terminal": terminal}
        row |= {"reward": led.reward if led else 0, "prev_action": led.action if led else 0}
        rows.append((row | {"cont": not terminal, "valid": True}, -1 if last else index))

    for t in range(len(steps.reward)):
        step = at(steps, t)
        if not rows or rows[-1][0]["is_last"]:
            record(step.obs, step.action)
        after.append(len(rows))
        record(step.next_obs, step.action + 2, step)
    return rows, after


def test_dreamer_s_rows():
    steps = random_steps(0, (30, 2), end_rate=0.15)  # A step's action is its index.
    goes_on = ~(steps.terminated | steps.truncated)[:-1]
    steps.obs[1:][goes_on] = steps.next_obs[:-1][goes_on]
    steps = steps.replace(obs={"x": steps.obs}, next_obs={"x": steps.next_obs})
    dreamer_rows = recipe("agents.md", "dreamer_rows")
    draw = jax.jit(lambda buf: replay.sample_sequences(buf, KEY, 64, length=7))
    empty = replay.init(at(steps, 0, 0), capacity=60, num_envs=2)
    batch, lay_out = draw(replay.extend(empty, steps)), jax.jit(dreamer_rows)
    found = jax.device_get(lay_out(batch))
    recorded = [rows_as_dreamer_records_them(at(steps, slice(None), env)) for env in range(2)]
    for b, index in enumerate(batch.index.tolist()):
        rows, after = recorded[index % 2]
        expected = jax.tree.map(lambda *xs: np.stack(xs), *rows[after[index // 2] :][:6])
        assert_trees_close(at(found, slice(None), b), expected)
    rows = found[0]
    assert (rows["is_last"] & rows["cont"]).any() and rows["is_terminal"].any()
    assert not lay_out(draw(empty))[0]["valid"].any()


def test_fasttd3():
    def reset(key):
        state = jnp.stack([jnp.float32(0), jax.random.uniform(key, dtype=jnp.float32)])
        return state, state[1:]

    def step(key, state, action):
        state = state + jnp.stack([jnp.float32(1), action[0]])
        return state, state[1:], state.sum(), state[1] < -0.3, {}

    def actor(params, obs):
        return params * obs.repeat(400, 1)  # so many that one step shows the scale of its noise

    def critics(params, obs, action):
        return jnp.stack([obs["state"] + action[:, 0], 2.5 * obs["obs"][:, 0]])

    policy = recipe("agents.md", "fasttd3_policy", actor=actor)
    targets = recipe("agents.md", "fasttd3_targets", actor=actor, critics=critics)

    def noting_the_scale(*args):
        action, _, scale = policy(*args)
        return action, scale, scale

    env = envs.with_state(envs.from_functions(reset, step, max_steps=4), lambda raw: raw[0])

    @jax.jit
    def run():
        col = collector.init(env, KEY, num_envs=8, carry=0.0)
        _, steps = collector.collect(col, env, noting_the_scale, -0.9, KEY, num_steps=14)
        buf = replay.extend(replay.init(at(steps, 0, 0), capacity=8 * 10, num_envs=8), steps)
        return steps, *targets(-2.0, buf, KEY, per_env=100, n=3, gamma=0.5, smoothing=0.0)

    steps, batch, target = jax.device_get(run())
    done, scale = steps.terminated | steps.truncated, steps.extras
    np.testing.assert_array_equal(scale[1:] != scale[:-1], done[:-1])
    assert scale.min() >= 0.05 and scale.max() <= 0.8 and len(set(scale[0])) == 8
    np.testing.assert_allclose((steps.action + 0.9 * steps.obs["obs"]).std(-1), scale, rtol=0.2)

    assert batch.data.terminated.any() and (batch.data.truncated & (batch.discount > 0.2)).any()
    assert np.abs(np.bincount(batch.index % 8) - 100).max() < 40
    for index, got in zip(batch.index, target, strict=True):
        first, e = divmod(index, 8)
        expected, discount = 0, 1
        for t in range(first, min(first + 3, 14)):
            expected, discount = expected + discount * steps.reward[t, e], discount * 0.5
            if done[t, e]:
                break
        if not steps.terminated[t, e]:
            x, time = steps.next_obs["obs"][t, e, 0], steps.obs["state"][t, e] + 1
            expected += discount * min(time + np.clip(-2 * x, -1, 1), 2.5 * x)
        assert abs(got - expected) < 1e-5
