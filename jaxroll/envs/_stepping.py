"""Stepping an environment by hand, with no auto-reset."""

import dataclasses
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp

from jaxroll._core import checks, closures, count, loops, shards, state, trees
from jaxroll._core.jit import scoped
from jaxroll._core.shards import AUTO
from jaxroll._core.state import check_single
from jaxroll._core.trees import AxisName, PyTree
from jaxroll.envs import _branches, _env
from jaxroll.envs._branches import Branch
from jaxroll.envs._env import Env
from jaxroll.envs._wrapper import layers
from jaxroll.transition import BAD_ACTIONS, MISMATCH, Transition


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a state remembers of its environment: plain values, which compare and pickle."""

    name: str
    wrappers: tuple[str, ...]
    raw_structure: Any
    raw_leaves: tuple[int, ...]  # the places of the suite's own state among all the leaves
    per_env: tuple[str, ...] = ()  # the parameters that had a value for each environment

    @classmethod
    def of(cls, env: Env, env_state: PyTree) -> Self:
        """Describes `env`, given a state or a batch of states from `_env.reset`."""
        structure = trees.structure(env_state)
        places = env._dynamics.raw(structure.unflatten(range(structure.num_leaves)))
        raw = trees.structure(places), tuple(jax.tree.leaves(places))
        return cls(env.name, _wrappers(env), *raw, tuple(sorted(env._per_env)))

    def check(self, env: Env, subject: str) -> None:
        """Raises, with a message that starts with `subject`, unless `env` has these layers.

        Parameters may change between calls, but `per_env` values that are gone were forgotten.
        """
        made = (self.name, *self.wrappers)
        given = (env.name, *_wrappers(env))
        if made != given:
            raise ValueError(f"{subject} {' in '.join(made)}, but env is {' in '.join(given)}.")
        missing = ", ".join(repr(name) for name in self.per_env if name not in env._per_env)
        if missing:
            raise ValueError(
                f"{subject} {self.name} with per_env values of {missing}, but env has none, so "
                "they would be ignored. Pass the Env that envs.per_env returned. To go on with "
                "one value for all, give per_env that value for each environment."
            )


class EnvState(state.State):
    """Where one environment is, or each of a batch. `envs.reset` and `col.env_state` give one."""

    _env_state: PyTree = state.field(env_axis=0)
    _obs: PyTree = state.field(env_axis=0)
    _mismatches: jax.Array = state.field(env_axis=0)
    _bad_actions: jax.Array = state.newer(0, env_axis=0)
    _origin: Origin = state.field(static=True)
    _branch: Branch | None = state.field(env_axis=0, default=None)  # only from `with_state`

    @property
    def obs(self) -> PyTree:
        """What the policy sees."""
        return self._obs

    @property
    def raw(self) -> PyTree:
        """The suite's own state, without what transforms add to it."""
        leaves = jax.tree.leaves(self._env_state)
        return self._origin.raw_structure.unflatten(leaves[i] for i in self._origin.raw_leaves)

    @property
    def _batched(self) -> bool:  # type: ignore[override]
        return self._mismatches.ndim > 0

    def _run_axes(self) -> int:
        return max(self._mismatches.ndim - 1, 0)

    def _settings(self) -> dict[str, Any]:
        return {"env": self._origin.name}

    def _stored(self) -> dict[str, PyTree]:
        names = ("obs", "env_state", "mismatches", "bad_actions")
        branch = {} if self._branch is None else {"branch": self._branch}
        return {name: getattr(self, f"_{name}") for name in names} | branch

    def faults(self) -> dict[str, Any]:
        """See `State.faults`."""
        return {MISMATCH: self._mismatches, BAD_ACTIONS: self._bad_actions}


@scoped
def reset(
    env: Env, key: chex.PRNGKey, *, num_envs: int | None = None, axis_name: AxisName = AUTO
) -> EnvState:
    """Starts an episode, to be stepped by hand.

    Args:
        env: A compiled environment.
        key: Draws the start.
        num_envs: Starts a batch of this size, as an environment with `per_env` parameters needs.
        axis_name: Inside `shard_map`, makes each shard draw other starts from the same key.
            `sharding.data_parallel` sets it.

    Examples:
        >>> import jax
        >>> from jaxroll import envs
        >>> state = envs.reset(envs.make("CartPole-v1"), jax.random.key(0))
        >>> state.obs.shape, int(state.raw.time)
        ((4,), 0)
    """
    num_envs = None if num_envs is None else checks.size("num_envs", num_envs)
    _check("reset", env, key, num_envs)
    return _reset(env, shards.own_key(key, axis_name), num_envs)


@scoped
def step(
    state: EnvState, env: Env, action: PyTree, key: chex.PRNGKey
) -> tuple[EnvState, Transition]:
    """Takes one step, and starts no new episode: after one that is `done`, call `reset`.

    A state from `with_state` instead stays at its episode's end, with rewards of zero.

    Args:
        state: One environment, or a batch of them. It stays valid, so a search can branch from it.
        env: The environment that `state` was made for. Its parameters may have changed since.
        action: The action, or `[N, ...]` actions for a batch.
        key: One key, which drives the environment.

    Returns:
        The state after the step, whose `obs` is the step's `next_obs`, and the step.

    Examples:
        >>> import jax
        >>> from jaxroll import envs
        >>> env, key = envs.make("CartPole-v1", max_steps_in_episode=1), jax.random.key(0)
        >>> state, step = envs.step(envs.reset(env, key), env, 1, key)
        >>> bool(step.truncated), int(state.raw.time)
        (True, 1)
    """
    checks.instance("state", state, EnvState, "envs.reset makes one.")
    check_single("state", state)
    if state._branch is not None:
        if state._mismatches.dtype != jnp.uint32:
            raise TypeError(
                "state has been cast or scaled, as if it were an observation. Change only "
                'obs["obs"], and leave obs["state"] as it is.'
            )
        env = _branches.searched(env, state._branch, len(state._origin.wrappers))
    _check("step", env, key, len(state._mismatches) if state._batched else None)
    state._origin.check(env, "state is of")
    return _step(state, env, action, key)


@closures.jit("num_envs")
def _reset(env: Env, key: chex.PRNGKey, num_envs: int | None) -> EnvState:
    shape = () if num_envs is None else (num_envs,)
    keys = jax.random.split(key, shape) if shape else key
    env_state, obs = _env.reset(env, keys, batched=bool(shape))
    counters = [jnp.zeros(shape, jnp.uint32) for _ in range(2)]
    env_state, obs, (mismatches, bad) = loops.vary_like((env_state, obs, counters), key)
    return EnvState(env_state, obs, mismatches, bad, Origin.of(env, env_state))


@closures.jit()
def _step(old: EnvState, env: Env, action: PyTree, key: chex.PRNGKey) -> Any:
    shape = old._mismatches.shape
    action = trees.strong(action)
    checks.leading("action", action, shape)
    keys = key
    if shape:  # the shards of a batch may be given one key
        axes = tuple(sorted(loops.varying(old._mismatches))) or None
        keys = jax.random.split(shards.own_key(key, axes), shape)
    env = dataclasses.replace(env, _dynamics=env._dynamics.without_auto_reset())
    branch = old._branch
    if branch is None:
        out = _env.step(env, keys, old._env_state, old.obs, action, batched=bool(shape))
    else:
        env = dataclasses.replace(env, _per_env=env._per_env | branch.params)
        out = _branches.step(branch, env, keys, old._env_state, old.obs, action)
        branch = Branch(branch.params, out.terminated, out.truncated)
    mismatches = count.saturating_add(old._mismatches, out.mismatch)
    bad = count.saturating_add(old._bad_actions, _env.bad_actions(env, action, batched=bool(shape)))
    new = EnvState(out.state, out.next_obs, mismatches, bad, old._origin, branch)
    return new, out.transition(old.obs, action)


def _check(function: str, env: Env, key: chex.PRNGKey, num_envs: int | None) -> None:
    checks.instance("env", env, Env, "Make one with envs.make or an envs.from_* function.")
    checks.key(key)
    if _env.on_host(env):
        raise TypeError(
            f"envs.{function}: {env.name} runs on the host, and keeps its own state. Call "
            f"{function} of the Gymnasium environment, or use the collector."
        )
    size = _env.fixed_num_envs(env)
    if num_envs is not None:
        _env.check_num_envs(env, num_envs)
    elif size is not None:
        raise ValueError(
            f"envs.{function}: {env.name} has parameters for {size} environments. Start them all "
            f"with envs.reset(env, key, num_envs={size}) and step them as a batch, or start one "
            "without per_env."
        )


def _wrappers(env: Env) -> tuple[str, ...]:
    """The names of the wrappers, innermost first."""
    return tuple(type(layer).__name__.lstrip("_") for layer in layers(env._dynamics))
