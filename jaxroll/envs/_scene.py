"""What a video needs to know of an environment."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxroll._core import checks
from jaxroll._core.trees import PyTree
from jaxroll.envs import _env, _params
from jaxroll.envs._env import Env


class Scene:
    """Draws the first environment of a batch.

    Attributes:
        env: The environment to step. It leaves out any auto-reset that it can.
        has_agents: Whether an observation has a row for each agent.
    """

    def __init__(self, env: Env) -> None:
        self._dynamics = env._dynamics.without_auto_reset()
        self._params = _params.replace(_env.all_params(env), first(env._per_env))
        self._draw: Callable[[PyTree], Any] | None = None
        self.env = dataclasses.replace(env, _dynamics=self._dynamics)
        self.has_agents = bool(self._dynamics.agents)

    def step_seconds(self) -> float | None:
        """Returns the time that a step takes, if it is known."""
        seconds = self._dynamics.step_seconds(self._params)
        return None if seconds is None else float(seconds)

    def always_ends(self) -> bool:
        """Tells whether episodes have a time limit, or end without one."""
        has_limit = self.env.max_steps is not None
        return has_limit or (_env.on_host(self.env) and _env.vector(self.env).always_ends())

    def use_renderer(
        self, render: Callable[[Any], Any] | None, cleanup: contextlib.ExitStack
    ) -> bool:
        """Has states drawn by `render`, or else by the suite. Tells whether either will."""
        if render is not None:
            self._draw = lambda state: render(self._dynamics.raw(state))
            return True
        draw = self._dynamics.renderer(cleanup)
        if draw is None:
            return False
        note = f"This was raised in {self.env.name}'s own renderer. render= takes its place."
        self._draw = checks.calling(note, Exception)(lambda state: draw(state, self._params))
        return True

    def picture(self, state: PyTree, done: bool) -> Any:
        """Draws a state. Returns None with no renderer, or if a reset has replaced the state."""
        is_lost = done and not self._dynamics.has_final_state
        return None if self._draw is None or is_lost else self._draw(state)


def first(batch: PyTree) -> PyTree:
    """Returns the first environment's part."""
    return jax.tree.map(lambda x: x[0], batch)
