"""Pgx's games."""

import contextlib
import dataclasses
import inspect
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxroll._core.trees import PyTree
from jaxroll.envs import _env
from jaxroll.envs._dynamics import Draw, Outcome
from jaxroll.envs._env import Env
from jaxroll.envs._spaces import Discrete
from jaxroll.envs._suites import _adapter, _renderers


@dataclasses.dataclass(frozen=True)
class _Pgx(_adapter.Adapter):
    num_actions: int
    limit: int | None  # of Freeway, whose timer is its only end

    def reset(self, key: chex.PRNGKey, params: PyTree) -> tuple[PyTree, PyTree]:
        state = self.env.init(key)
        return state, _observe(state)

    def step(self, key: chex.PRNGKey, state: PyTree, action: PyTree, params: PyTree) -> Outcome:
        state = self.env.step(state, action.astype(jnp.int32), key)
        reward = state.rewards[0] if self.env.num_players == 1 else state.rewards
        timed_out = state.terminated & (self.limit is not None)
        flags = (state.terminated & ~timed_out, state.truncated | timed_out)
        return self.convert(Outcome(state, _observe(state), reward, *flags))

    def action_space(self, params: PyTree) -> Discrete:
        return Discrete(self.num_actions)

    def max_steps(self, params: PyTree) -> int | None:
        return self.limit

    def action_mask(self, obs: PyTree) -> jax.Array:
        return obs["action_mask"]

    def suite_renderer(self, cleanup: contextlib.ExitStack) -> Draw | None:
        return _renderers.pgx(self.env)

    def step_seconds(self, params: PyTree) -> float | None:
        return 0.5 if self.env.num_players > 1 else None  # time enough to follow a move


def from_pgx(env: Any) -> Env:
    """Adapts a Pgx game. A step is one move, by whichever player's turn it is.

    An observation is a dict: `"player"` is who moves, `"obs"` is that player's view, and
    `"action_mask"` holds the legal moves, from which `collector.random_policy` draws. Rewards
    are `[players]`, by player, or a scalar in a game for one. A cap on the number of moves is a
    rule that decides the game, so it terminates. The timer of MinAtar's Freeway truncates.

    Args:
        env: A Pgx id such as `"tic_tac_toe"`, or a game such as `pgx.go.Go(size=5)`.
    """
    pgx = _adapter.load("pgx", "pgx", is_32_bit=True)
    identity = env
    if isinstance(env, str):
        env = _adapter.make("pgx", env, pgx.available_envs(), pgx.make)
    elif not isinstance(env, pgx.Env):
        raise TypeError(f"env must be a Pgx id or game, got {type(env).__name__}.")
    if getattr(inspect.unwrap(env.step), "__module__", None) == "pgx.experimental.wrappers":
        raise ValueError(
            f"{env.id}'s step is wrapped in auto_reset, which loses the final position. The "
            "collector resets environments: pass the game without it."
        )
    with _adapter.constructing(is_32_bit=True):
        (size,) = jax.eval_shape(lambda: env.init(jax.random.key(0))).legal_action_mask.shape
    limit = None
    if type(env).__module__ == "pgx.minatar.freeway":  # It ends once its timer is below zero.
        limit = int(_adapter.load("pgx.minatar.freeway", "pgx").time_limit) + 1
    return _env.new(_Pgx(env, identity, (), size, limit, name=env.id, is_32_bit=True))


def _observe(state: Any) -> dict[str, jax.Array]:
    return {
        "obs": state.observation,
        "action_mask": state.legal_action_mask,
        "player": state.current_player,
    }
