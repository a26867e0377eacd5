"""Running whole episodes: one per environment, so that short ones are not favoured."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxroll import episodes
from jaxroll._core import checks, count, loops, trees
from jaxroll._core.jit import jit
from jaxroll._core.records import Records
from jaxroll._core.trees import PyTree
from jaxroll.collector import _collect, _host, _policy, _resets
from jaxroll.collector._collect import ENV_HINT, Collector
from jaxroll.collector._policy import Policy
from jaxroll.envs import Env
from jaxroll.transition import Transition


def collect_episodes(
    env: Env,
    policy: Policy,
    params: PyTree,
    key: jax.Array,
    *,
    num_episodes: int,
    max_steps: int,
    carry: PyTree = None,
) -> episodes.Episodes:
    """Runs one episode in each of `num_episodes` fresh environments, and stops when all end.

    Args:
        env: The environment.
        policy: See the module's description.
        params: Passed to `policy`.
        key: Drives the policy and the environments.
        num_episodes: The size of the batch.
        max_steps: The length of the time axis. An episode that is longer is not `complete`.
        carry: One environment's initial carry, for a recurrent policy.

    Example:
        >>> import jax
        >>> from jaxroll import collector, envs
        >>> env = envs.make("CartPole-v1")
        >>> policy, key = collector.random_policy(env), jax.random.key(0)
        >>> batch = collector.collect_episodes(env, policy, None, key, num_episodes=4, max_steps=99)
        >>> batch.obs.shape
        (100, 4, 4)
    """
    checks.instance("env", env, Env, ENV_HINT)
    checks.key(key)
    return _host.where_it_runs(env, _collect_episodes)(
        env,
        _policy.as_pytree(policy),
        params,
        key,
        carry,
        num_episodes=checks.size("num_episodes", num_episodes),
        max_steps=checks.size("max_steps", max_steps),
    )


@jit("num_episodes", "max_steps")
def _collect_episodes(
    env: Env,
    policy: Policy,
    params: PyTree,
    key: jax.Array,
    carry: PyTree,
    *,
    num_episodes: int,
    max_steps: int,
) -> episodes.Episodes:
    example = _collect.example(env, policy, params, carry=carry, num_envs=num_episodes)
    batch = episodes.init(example, max_steps=max_steps, num_envs=num_episodes)
    index = jnp.arange(num_episodes, dtype=jnp.uint32)
    return _run(
        env, policy, params, key, carry, index, max_steps, batch, episodes.add, lambda b: b.complete
    )


def evaluate(
    env: Env,
    policy: Policy,
    params: PyTree,
    key: jax.Array,
    *,
    num_episodes: int,
    num_envs: int | None = None,
    max_steps: int | None = None,
    carry: PyTree = None,
) -> Records:
    """Runs exactly `num_episodes` episodes and returns their records, storing no steps.

    Which episodes count is fixed before they run, so short ones are not favoured. Episode `i`
    runs in environment `i % num_envs`, and the environment's randomness does not depend on
    `num_envs`.

    Args:
        env: The environment.
        policy: See the module's description.
        params: Passed to `policy`.
        key: Drives the policy and the environments.
        num_episodes: The number of records.
        num_envs: How many run at once. Defaults to all of them.
        max_steps: Cuts an episode off, and marks it as not `complete`. Defaults to the
            environment's time limit.
        carry: One environment's initial carry, for a recurrent policy.

    Returns:
        `Records` of `[num_episodes]`, all valid. `step` is the running total of the lengths.

    Example:
        >>> import jax
        >>> from jaxroll import collector, envs
        >>> env = envs.make("CartPole-v1")
        >>> policy, key = collector.random_policy(env), jax.random.key(0)
        >>> records = collector.evaluate(env, policy, None, key, num_episodes=128)
        >>> bool(18 < records.episode_return.mean() < 27)
        True
    """
    checks.instance("env", env, Env, ENV_HINT)
    checks.key(key)
    num_episodes = checks.size("num_episodes", num_episodes)
    if num_envs is None:
        num_envs = env._settings()["num_envs"] or num_episodes
    num_envs = checks.size("num_envs", num_envs)
    limit = env.max_steps if max_steps is None else checks.size("max_steps", max_steps)
    if limit is None:
        raise ValueError(f"{env.name} has no time limit, so evaluate needs max_steps.")
    return _host.where_it_runs(env, _evaluate)(
        env,
        _policy.as_pytree(policy),
        params,
        key,
        carry,
        limit,
        num_episodes=num_episodes,
        num_envs=num_envs if env._settings()["num_envs"] else min(num_envs, num_episodes),
    )


@jit("num_episodes", "num_envs")
def _evaluate(
    env: Env,
    policy: Policy,
    params: PyTree,
    key: jax.Array,
    carry: PyTree,
    limit: int | jax.Array,
    *,
    num_episodes: int,
    num_envs: int,
) -> Records:
    example = _collect.example(env, policy, params, carry=carry, num_envs=num_envs)
    dtype = trees.wide_float(example.reward)
    false = jnp.zeros(num_envs, bool)

    def add(old: Records, step: Transition) -> Records:
        new = dataclasses.replace(
            old,
            episode_return=old.episode_return + step.reward.astype(dtype),
            length=old.length + 1,
            truncated=~step.terminated,
            info=step.info,
            complete=step.done,
        )
        return trees.select(old.complete, old, new)

    def run_round(_: None, index: jax.Array) -> tuple[None, Records]:
        start = Records(
            episode_return=jnp.zeros((num_envs, *example.reward.shape), dtype),
            length=jnp.zeros(num_envs, jnp.int32),
            truncated=false,
            env=jnp.arange(num_envs, dtype=jnp.int32),
            step=count.zeros((num_envs,)),
            info=trees.zeros(example.info, (num_envs,)),
            valid=~false,
            complete=index >= num_episodes,  # spare environments of the last round
        )
        ended = lambda records: records.complete  # noqa: E731
        return None, _run(env, policy, params, key, carry, index, limit, start, add, ended)

    rounds = -(-num_episodes // num_envs)
    index = jnp.arange(rounds * num_envs, dtype=jnp.uint32).reshape(rounds, num_envs)
    scan = _host.scan if env._on_host else loops.scan
    records = trees.merge_axes(scan(run_round, None, index)[1])
    records = jax.tree.map(lambda x: x[:num_episodes], records)
    low = jnp.cumsum(records.length.astype(jnp.uint32), dtype=jnp.uint32)
    wraps = jnp.cumsum(low < records.length.astype(jnp.uint32), dtype=jnp.uint32)
    return dataclasses.replace(records, step=count.Count(wraps, low))


def _run(
    env: Env,
    policy: Policy,
    params: PyTree,
    key: jax.Array,
    carry: PyTree,
    index: jax.Array,
    limit: int | jax.Array,
    result: PyTree,
    add: Callable[[PyTree, Transition], PyTree],
    ended: Callable[[PyTree], jax.Array],
) -> PyTree:
    """Folds the steps of the episodes numbered `index` into `result`, until all have ended."""
    if env._on_host:
        return _host.run_episodes(env, policy, params, key, carry, index, limit, result, add, ended)
    env._require(len(index))
    start_key, env_key, policy_key = jax.random.split(key, 3)
    policy_key = jax.random.fold_in(policy_key, index[0])
    env_state, obs = _resets.draw(env, start_key, index)
    col = Collector(obs, env_state, trees.repeat(carry, len(index)), index, index, None, env.name)

    def more(loop: tuple[jax.Array, Collector, PyTree]) -> jax.Array:
        return (loop[0] < jnp.asarray(limit).astype(jnp.int32)) & ~ended(loop[2]).all()

    def step(loop: tuple[jax.Array, Collector, PyTree]) -> tuple[jax.Array, Collector, PyTree]:
        time, col, result = loop
        keys = (jax.random.fold_in(k, time) for k in (policy_key, env_key))
        transition, out, carry = _collect.advance(col, env, policy, params, *keys)
        obs = out.next_obs if out.obs is None else out.obs
        col = dataclasses.replace(col, _obs=obs, _env_state=out.state, _carry=carry)
        if out.obs is not None and isinstance(result, episodes.Episodes):
            wrong = _collect.mismatched(out) & ~result.complete
            mismatches = count.saturating_add(result._mismatches, wrong)
            result = dataclasses.replace(result, _mismatches=mismatches)
        return time + 1, col, add(result, transition)

    return loops.while_loop(more, step, (jnp.int32(0), col, result))[2]
