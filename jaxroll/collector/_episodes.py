"""Running whole episodes: one per environment, so that short ones are not favoured."""

import dataclasses
import inspect
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxroll import episodes
from jaxroll._core import checks, closures, count, shards, trees
from jaxroll._core.jit import scoped
from jaxroll._core.shards import AUTO
from jaxroll._core.trees import AxisName, PyTree
from jaxroll.collector import _host, _policy
from jaxroll.collector._collect import runner_for
from jaxroll.collector._policy import Agent, Policy
from jaxroll.envs import Env, _env
from jaxroll.monitor import _reduce
from jaxroll.monitor._records import Records
from jaxroll.monitor._reduce import Reduce
from jaxroll.transition import Transition


@scoped
def collect_episodes(
    env: Env,
    policy: Policy,
    params: PyTree,
    key: chex.PRNGKey,
    *,
    num_episodes: int,
    max_steps: int,
    carry: PyTree = None,
    group_size: int = 1,
    axis_name: AxisName = AUTO,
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
        group_size: Each group of this many neighbours is reset with one key, and so shares its
            start and what `envs.randomize` drew. The policy's draws still differ. It must divide
            `num_episodes`. Repeat any `per_env` values within a group yourself.
        axis_name: Inside `shard_map`, makes each shard run other episodes.
            `sharding.data_parallel` sets it.

    Examples:
        >>> import jax
        >>> from jaxroll import collector, envs
        >>> env = envs.make("CartPole-v1")
        >>> policy, key = collector.random_policy(env), jax.random.key(0)
        >>> batch = collector.collect_episodes(env, policy, None, key, num_episodes=4, max_steps=99)
        >>> batch.obs.shape
        (100, 4, 4)
    """
    run = _runnable(_collect_episodes, env)
    checks.key(key)
    agent = _policy.agent(policy, params, carry)
    sizes = checks.size("num_episodes", num_episodes), checks.size("max_steps", max_steps)
    group_size = checks.size("group_size", group_size)
    if num_episodes % group_size:
        raise ValueError(f"group_size={group_size} does not divide num_episodes={num_episodes}.")
    key = shards.own_key(key, axis_name)
    return run(env, agent, key, *sizes, group_size)


def _runnable(jitted: Any, env: Env) -> Any:
    """Takes the `jit` off a function if it is to step an environment on the host."""
    return inspect.unwrap(jitted) if runner_for(env) is _host else jitted


@closures.jit("num_episodes", "max_steps", "group_size")
def _collect_episodes(
    env: Env, agent: Agent, key: chex.PRNGKey, num_episodes: int, max_steps: int, group_size: int
) -> episodes.Episodes:
    runner = runner_for(env)
    example = runner.example(env, agent, num_episodes)
    batch = episodes.init(example, max_steps=max_steps, num_envs=num_episodes)
    index = jnp.arange(num_episodes, dtype=jnp.uint32)
    return runner.run_episodes(env, agent, key, index, max_steps, batch, _add_step, group_size)


def _add_step(batch: episodes.Episodes, step: Transition, *faults: Any) -> episodes.Episodes:
    return episodes.add(episodes.count_faults(batch, *faults), step)


@scoped
def evaluate(
    env: Env,
    policy: Policy,
    params: PyTree,
    key: chex.PRNGKey,
    *,
    num_episodes: int,
    num_envs: int | None = None,
    max_steps: int | None = None,
    carry: PyTree = None,
    reduce: Reduce = None,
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
        reduce: What an episode keeps of an info value, as in `monitor.init`: its `"sum"`, its
            `"max"` or, by default, its `"last"`. A dict gives rules by name.

    Returns:
        `Records` of `[num_episodes]`, all valid. `step` is the running total of the lengths. An
        episode has a NaN return if an action was outside its `Discrete` space, or if a sum of
        integer info values overflowed.

    Examples:
        >>> import jax
        >>> from jaxroll import collector, envs
        >>> env = envs.make("CartPole-v1")
        >>> policy, key = collector.random_policy(env), jax.random.key(0)
        >>> records = collector.evaluate(env, policy, None, key, num_episodes=128)
        >>> bool(18 < records.episode_return.mean() < 27)
        True
    """
    run = _runnable(_evaluate, env)
    checks.key(key)
    num_episodes = checks.size("num_episodes", num_episodes)
    fixed = _env.fixed_num_envs(env)
    num_envs = checks.size("num_envs", (fixed or num_episodes) if num_envs is None else num_envs)
    num_envs = num_envs if fixed else min(num_envs, num_episodes)
    limit = env.max_steps if max_steps is None else checks.int32_size("max_steps", max_steps)
    if _env.on_host(env):
        _env.vector(env).check_scores()
        if limit is None and _env.vector(env).always_ends():
            limit = 2**31 - 1
    if limit is None:
        raise ValueError(f"{env.name} has no known time limit, so evaluate needs max_steps.")
    agent = _policy.agent(policy, params, carry)
    return run(env, agent, key, limit, num_episodes, num_envs, _reduce.frozen(reduce))


@closures.jit("num_episodes", "num_envs", "reduce")
def _evaluate(
    env: Env,
    agent: Agent,
    key: chex.PRNGKey,
    limit: chex.Numeric,
    num_episodes: int,
    num_envs: int,
    reduce: Reduce,
) -> Records:
    runner = runner_for(env)
    example = runner.example(env, agent, num_envs)
    dtype = trees.wide_float(example.reward)
    rules, kept = _reduce.checked(reduce, example.info, "an environment")
    false = jnp.zeros(num_envs, bool)

    def add(old: Records, step: Transition, _: Any, bad_action: jax.Array | None) -> Records:
        reward = step.reward.astype(dtype)
        # Records count no faults, so the return says it.
        for fault in jax.tree.leaves((bad_action, _reduce.overflows(rules, old.info, step.info))):
            reward = jnp.where(trees.align(fault, reward.ndim), jnp.nan, reward)
        new = dataclasses.replace(
            old,
            episode_return=old.episode_return + reward,
            length=old.length + 1,
            truncated=~step.terminated,
            info=_reduce.fold(rules, old.info, step.info),
            complete=step.done,
        )
        return trees.select(old.complete, old, new)

    def run_round(index: jax.Array) -> Records:
        empty = Records(
            episode_return=jnp.zeros((num_envs, *example.reward.shape), dtype),
            length=jnp.zeros(num_envs, jnp.int32),
            truncated=false,
            env=jnp.arange(num_envs, dtype=jnp.int32),
            step=count.zeros((num_envs,)),
            info=_reduce.blank(rules, kept, (num_envs,)),
            valid=~false,
            complete=index >= num_episodes,  # spare environments of the last round
        )
        return runner.run_episodes(env, agent, key, index, limit, empty, add)

    rounds = -(-num_episodes // num_envs)
    index = jnp.arange(rounds * num_envs, dtype=jnp.uint32).reshape(rounds, num_envs)
    records = trees.merge_axes(runner.map_rounds(run_round, index))
    records = jax.tree.map(lambda x: x[:num_episodes], records)
    low = jnp.cumsum(records.length.astype(jnp.uint32), dtype=jnp.uint32)
    # The low word has wrapped wherever the total is less than what was just added.
    wraps = jnp.cumsum(low < records.length.astype(jnp.uint32), dtype=jnp.uint32)
    return dataclasses.replace(records, step=count.Count(wraps, low))
