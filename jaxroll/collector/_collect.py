"""Collecting a fixed number of steps, across episode boundaries."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxroll._core import checks, count, loops, state, trees
from jaxroll._core.jit import jit
from jaxroll._core.trees import AxisName, PyTree
from jaxroll.collector import _host, _loop, _policy, _resets
from jaxroll.collector._policy import Policy
from jaxroll.envs import Env
from jaxroll.envs._env import Outcome
from jaxroll.transition import MISMATCH, Transition

ENV_HINT = "Make one with envs.make or an envs.from_* function."


class Collector(state.State):
    """A batch of running environments, and the carry of a recurrent policy."""

    _obs: PyTree = state.per_env(0)
    _env_state: PyTree = state.per_env(0)
    _carry: PyTree = state.per_env(0)
    _index: jax.Array = state.per_env(0)  # among all shards; random numbers are derived from it
    _mismatches: jax.Array = state.per_env(0)
    _initial_carry: PyTree
    _env_name: str = state.static()

    @property
    def num_envs(self) -> int:
        """The number of environments."""
        return self._index.shape[-1]

    @property
    def obs(self) -> PyTree:
        """`[N, ...]` what the policy will see next."""
        return self._obs

    @property
    def carry(self) -> PyTree:
        """`[N, ...]` the carry that the policy will be given next, or None."""
        return self._carry

    def _run_axes(self) -> int:
        return self._index.ndim - 1

    def _settings(self) -> dict[str, Any]:
        return {"env": self._env_name, "num_envs": self.num_envs}

    def _faults(self) -> dict[str, Any]:
        return {MISMATCH: self._mismatches}


def init(
    env: Env, key: jax.Array, *, num_envs: int, carry: PyTree = None, axis_name: AxisName = None
) -> Collector:
    """Starts an episode in each of `num_envs` environments.

    Args:
        env: The environment.
        key: Draws the starts.
        num_envs: The size of the batch.
        carry: One environment's initial carry, for a recurrent policy. Each environment returns
            to it when its episode ends.
        axis_name: When called inside `shard_map`, the mesh axis, so that shards differ.

    Example:
        >>> import jax
        >>> from jaxroll import collector, envs
        >>> collector.init(envs.make("CartPole-v1"), jax.random.key(0), num_envs=8).obs.shape
        (8, 4)
    """
    checks.instance("env", env, Env, ENV_HINT)
    checks.key(key)
    if env._on_host:
        arrays = _host.start(env, key, carry, checks.size("num_envs", num_envs))
        return Collector(*arrays, env.name)
    return _init(env, key, carry, num_envs=checks.size("num_envs", num_envs), axis_name=axis_name)


@jit("num_envs", "axis_name")
def _init(
    env: Env, key: jax.Array, carry: PyTree, *, num_envs: int, axis_name: AxisName
) -> Collector:
    env._require(num_envs)
    index = jnp.arange(num_envs, dtype=jnp.uint32)
    if axis_name is not None:
        index += jax.lax.axis_index(axis_name).astype(jnp.uint32) * num_envs
    env_state, obs = _resets.draw(env, jax.random.fold_in(key, 0), index)
    per_env = (obs, env_state, trees.repeat(carry, num_envs), index, jnp.zeros_like(index))
    obs, env_state, carries, index, mismatches = loops.vary_like(per_env, index)
    return Collector(obs, env_state, carries, index, mismatches, trees.strong(carry), env.name)


def collect(
    col: Collector,
    env: Env,
    policy: Policy,
    params: PyTree,
    key: jax.Array,
    *,
    num_steps: int,
    reset: Literal["auto", "lazy", "always"] = "auto",
) -> tuple[Collector, Transition]:
    """Runs the policy for `num_steps` steps in every environment.

    Args:
        col: Where the environments are.
        env: The environment that `col` was made for. Its parameters may have changed since.
        policy: See the module's description.
        params: Passed to `policy`.
        key: Drives the policy, the environments and their resets.
        num_steps: The length of the time axis.
        reset: `"lazy"` computes a start only for environments that ended, in a loop. `"always"`
            computes one for every environment at every step. Both draw the same starts and can
            be differentiated. `"auto"` is lazy if resets are costly, or on a CPU with 32 or more
            environments.

    Returns:
        The collector after the steps, and the steps `[T, N, ...]`.

    Example:
        >>> import jax
        >>> from jaxroll import collector, envs
        >>> env, key = envs.make("CartPole-v1"), jax.random.key(0)
        >>> col = collector.init(env, key, num_envs=8)
        >>> policy = collector.random_policy(env)
        >>> col, steps = collector.collect(col, env, policy, None, key, num_steps=16)
        >>> steps.obs.shape
        (16, 8, 4)
    """
    checks.instance("col", col, Collector, "collector.init makes one.")
    checks.instance("env", env, Env, ENV_HINT)
    checks.key(key)
    if reset not in _resets.MODES:
        raise ValueError(f"reset must be one of {_resets.MODES}, got {reset!r}.")
    if env.name != col._env_name:
        raise ValueError(f"The collector runs {col._env_name}, but env is {env.name}.")
    num_steps = checks.size("num_steps", num_steps)
    if env._on_host:
        return _host.collect(col, env, _policy.as_pytree(policy), params, key, num_steps)
    return _collect(
        col, env, _policy.as_pytree(policy), params, key, num_steps=num_steps, reset=reset
    )


@jit("num_steps", "reset")
def _collect(
    col: Collector,
    env: Env,
    policy: Policy,
    params: PyTree,
    key: jax.Array,
    *,
    num_steps: int,
    reset: str,
) -> tuple[Collector, Transition]:
    if col._index.ndim != 1:
        raise ValueError("This collector is a batch of collectors: call collect under jax.vmap.")
    env._require(col.num_envs)

    keys = jax.random.split(key, (num_steps, 3))
    # Shards hold different indices, so their policies draw different numbers from one key.
    policy_keys = jax.vmap(_resets.env_keys, (0, None))(keys[:, 0], col._index[:1])[:, 0]

    def holding(now: tuple[PyTree, ...]) -> Collector:
        return dataclasses.replace(col, _env_state=now[0], _obs=now[1], _carry=now[2])

    @jax.jit  # so that the policy and the environment are traced once for all platforms
    def act(now: tuple[PyTree, ...], keys: tuple[jax.Array, ...]) -> tuple[Any, ...]:
        return advance(holding(now), env, policy, params, *keys)

    def step(now: tuple[PyTree, ...], keys: tuple[jax.Array, ...], restart: _loop.Restart) -> Any:
        transition, out, carry = act(now, keys)
        done = transition.done
        carry = _policy.restart_carry(done, col._initial_carry, carry)
        if out.obs is None:
            return (*restart(done, (out.state, out.next_obs)), carry), (transition, None)
        return (out.state, out.obs, carry), (transition, mismatched(out))

    first = col._env_state, col._obs, col._carry
    last, (steps, wrong) = _loop.run(
        step,
        first,
        (policy_keys, keys[:, 1]),
        env=env,
        index=col._index,
        reset_keys=keys[:, 2],
        mode=reset,
        traced=act.trace(first, (policy_keys[0], keys[0, 1])),
    )
    if wrong is None:
        return holding(last), steps
    mismatches = count.saturating_add(col._mismatches, wrong.sum(0, dtype=jnp.uint32))
    return dataclasses.replace(holding(last), _mismatches=mismatches), steps


def advance(
    col: Collector,
    env: Env,
    policy: Policy,
    params: PyTree,
    policy_key: jax.Array,
    env_key: jax.Array,
) -> tuple[Transition, Outcome, PyTree]:
    """Takes one step with no reset. Returns it, the environment's outcome and the new carry."""
    action, extras, carry = _policy.act(
        policy, params, col._obs, policy_key, col._carry, col.num_envs
    )
    out = env._step(_resets.env_keys(env_key, col._index), col._env_state, col._obs, action)
    transition = Transition(
        col._obs, action, out.reward, out.terminated, out.truncated, out.next_obs, extras, out.info
    )
    return transition, out, carry


def example(
    env: Env, policy: Policy, params: PyTree, *, carry: PyTree = None, num_envs: int | None = None
) -> Transition:
    """Returns zeros shaped like one step of one environment, to initialise buffers with.

    The environment and the policy are only traced, not run. Give `num_envs` if the policy works
    with only one size of batch.

    Example:
        >>> from jaxroll import collector, envs
        >>> env = envs.make("CartPole-v1")
        >>> collector.example(env, collector.random_policy(env), None).obs.shape
        (4,)
    """
    checks.instance("env", env, Env, ENV_HINT)
    if env._on_host:
        return _host.example(env, policy, params, carry)

    def one_step() -> Transition:
        key = jax.random.key(0)
        col = init(env, key, num_envs=num_envs or env._settings()["num_envs"] or 2, carry=carry)
        return advance(col, env, policy, params, key, key)[0]

    return trees.zeros(checks.spec(jax.eval_shape(one_step), skip=1))


def mismatched(out: Outcome) -> jax.Array:
    """Tells where an environment that resets itself gave two observations within an episode."""

    def rows(x: jax.Array, y: jax.Array) -> jax.Array:
        unequal = x != y
        if jax.dtypes.issubdtype(x.dtype, jnp.floating):  # one formula may round in two ways
            unequal = ~jnp.isclose(x, y, rtol=1e-3, atol=1e-5, equal_nan=True)
        return unequal.reshape(len(x), -1).any(1)

    differs = jax.tree.reduce(jnp.logical_or, jax.tree.map(rows, out.obs, out.next_obs))
    return differs & ~(out.terminated | out.truncated)
