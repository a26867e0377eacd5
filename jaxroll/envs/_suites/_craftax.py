"""Craftax and Craftax-Classic."""

import contextlib
from collections.abc import Iterable
from typing import Any

import chex
import jax

from jaxroll._core.trees import PyTree
from jaxroll.envs import _env
from jaxroll.envs._dynamics import Draw, Outcome, known
from jaxroll.envs._env import Env
from jaxroll.envs._spaces import Discrete
from jaxroll.envs._suites import _adapter

_IDS = [f"Craftax{game}-{view}-v1" for game in ("", "-Classic") for view in ("Symbolic", "Pixels")]


class _Craftax(_adapter.Adapter):
    def reset(self, key: chex.PRNGKey, params: PyTree) -> tuple[PyTree, PyTree]:
        obs, state = self.env.reset_env(_adapter.raw_key(key), params)
        return state, obs

    def step(self, key: chex.PRNGKey, state: PyTree, action: PyTree, params: PyTree) -> Outcome:
        key = _adapter.raw_key(key)  # the state keeps it, so it must be of the kind that reset got
        obs, state, reward, _, info = self.env.step_env(key, state, action, params)
        # Craftax's own flag merges death, victory and the time limit.
        terminated = self.env.is_terminal(state, params.replace(max_timesteps=state.timestep + 1))
        truncated = state.timestep >= params.max_timesteps
        return self.convert(Outcome(state, obs, reward, terminated, truncated, info))

    def action_space(self, params: PyTree) -> Discrete:
        return Discrete(self.env.action_space(params).n)

    def max_steps(self, params: PyTree) -> Any:
        return params.max_timesteps

    def shortest_truncation(self, params: PyTree) -> float:
        return known(params.max_timesteps) if _adapter.comes_from(self.env, "craftax") else 1

    def suite_renderer(self, cleanup: contextlib.ExitStack) -> Draw:
        game = "craftax_classic" if "Classic" in self.name else "craftax"
        suite = _adapter.load(f"craftax.{game}.renderer", "craftax")
        pixels = jax.jit(suite.make_craftax_pixel_renderer(suite.BLOCK_PIXEL_SIZE_IMG))
        return lambda state, params: pixels(state).clip(0, 255).astype("uint8")


def from_craftax(
    env: Any, params: PyTree = None, *, info_keys: Iterable[str] = (), **changes: Any
) -> Env:
    """Adapts a Craftax environment.

    Death and victory terminate, and `max_timesteps` truncates. A world is generated only for an
    episode that starts, and no two episodes share one.

    Args:
        env: An id such as `"Craftax-Classic-Symbolic-v1"`, or an unwrapped environment, with or
            without auto-reset.
        params: Its parameters. Defaults to `env.default_params`.
        info_keys: The entries of the environment's `info` to keep, such as `"score"`.
        **changes: Override single parameters, such as `max_timesteps`.
    """
    bases = _adapter.load("craftax.environment_base.environment_bases", "craftax")
    identity = env
    if isinstance(env, str):
        _adapter.require_id("craftax", env, _IDS)
        with _adapter.constructing(is_32_bit=True):
            registry = _adapter.load("craftax.craftax_env", "craftax")
            env = registry.make_craftax_env_from_name(env, auto_reset=False)
    elif not isinstance(env, bases.EnvironmentAutoReset | bases.EnvironmentNoAutoReset):
        raise TypeError(
            f"env must be a Craftax id or an unwrapped Craftax environment, got "
            f"{type(env).__name__}. envs.from_gymnax steps an environment through its wrappers."
        )
    name = str(env.name).replace("-NoAutoReset", "")
    params = _adapter.override(name, env.default_params if params is None else params, changes)
    return _env.new(_Craftax(env, identity, info_keys, name=name, is_32_bit=True), params)
