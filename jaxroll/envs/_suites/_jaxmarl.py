"""JaxMARL's multi-agent environments."""

import contextlib
import dataclasses
import io
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxroll._core.trees import PyTree
from jaxroll.envs import _env
from jaxroll.envs._dynamics import Draw, Outcome
from jaxroll.envs._env import Env
from jaxroll.envs._spaces import Box, Discrete
from jaxroll.envs._suites import _adapter, _agents, _renderers

_LOG_WRAPPERS = {"LogWrapper", "MPELogWrapper", "SMAXLogWrapper", "OvercookedV2LogWrapper"}
_MABRAX_IDS = {"ant_4x2", "halfcheetah_6x1", "hopper_3x1", "humanoid_9|8", "walker2d_2x3"}
# These play a fixed number of rounds, and end in no other way.
_ROUNDS = {"CoinGame", "InTheGrid", "InTheGrid_2p", "InTheMatrix"}
# How many steps these play beyond `max_steps`: some compare before they count the step.
_EXTRA_STEPS = {"SimpleMPE": 1, "SMAX": 1} | dict.fromkeys(
    ["Overcooked", "OvercookedV2", "SwitchRiddle", "JaxNav"], 0
)


@dataclasses.dataclass(frozen=True)
class _JaxMarl(_adapter.Adapter):
    kinds: frozenset[str]  # the class names of the innermost environment
    space: Discrete | Box
    later: Any = dataclasses.field(compare=False)  # `env` with a later `max_steps`, if it has one

    def reset(self, key: chex.PRNGKey, params: PyTree) -> tuple[PyTree, PyTree]:
        obs, state = self.env.reset(key)
        return state, self._observe(obs, state, jnp.ones(len(self.agents), bool))

    def step(self, key: chex.PRNGKey, state: PyTree, action: PyTree, params: PyTree) -> Outcome:
        spaces = [self.env.action_space(agent) for agent in self.env.agents]
        actions: Any = _agents.unstack(action, spaces)
        if "InTheGrid_2p" not in self.kinds:  # which would unpack a dict into its keys
            actions = dict(zip(self.env.agents, actions, strict=True))

        def step_in(env: Any) -> tuple[Any, ...]:
            # Some steps write into the dicts of the state that they are given.
            return env.step_env(key, jax.tree.map(lambda x: x, state), actions)

        obs, after, rewards, done, info = step_in(self.env)
        # `ends` is `done` without the time limit.
        if self.kinds & _ROUNDS:
            ends = {"__all__": False}
        elif "MABraxEnv" in self.kinds:
            ends = {"__all__": done["__all__"] & (after.info["truncation"] == 0)}
        elif "SMAX" in self.kinds and _adapter.comes_from(self.env, "jaxmarl"):
            ends = {**done, "__all__": self.later.is_terminal(after)}  # spares a second battle
        else:  # The compiler merges what the two steps have in common.
            ends = done if self.later is None else step_in(self.later)[3]
        terminated = _adapter.flag(done["__all__"]) & _adapter.flag(ends["__all__"])
        truncated = _adapter.flag(done["__all__"]) & ~terminated
        gone = jnp.stack([_adapter.flag(ends.get(agent, False)) for agent in self.env.agents])
        obs = self._observe(obs, after, ~(gone | terminated))
        reward = jnp.stack([jnp.reshape(rewards[agent], ()) for agent in self.env.agents])
        return self.convert(Outcome(after, obs, reward, terminated, truncated, info))

    def action_space(self, params: PyTree) -> Discrete | Box:
        return self.space

    def action_mask(self, obs: PyTree) -> jax.Array | None:
        return obs.get("action_mask")

    def max_steps(self, params: PyTree) -> int | None:
        if self.kinds & _ROUNDS:
            return self.env.num_inner_steps * self.env.num_outer_steps
        if "MABraxEnv" in self.kinds:
            return -(-self.env.episode_length // self.env.action_repeat)
        known = self.kinds & _EXTRA_STEPS.keys()
        return self.env.max_steps + _EXTRA_STEPS[min(known)] if known else None

    def suite_renderer(self, cleanup: contextlib.ExitStack) -> Draw | None:
        return _renderers.jaxmarl(self.env, self.kinds, cleanup)

    def step_seconds(self, params: PyTree) -> Any:
        if "MABraxEnv" in self.kinds:
            return self.env.env.dt * self.env.action_repeat
        return getattr(self.env, "dt", None)

    def _observe(self, obs: Any, state: PyTree, alive: jax.Array) -> dict[str, PyTree]:
        if "InTheGrid" in self.kinds:  # which has stacked its agents, on two different axes
            rows = zip(obs["observations"], obs["inventory"].T, strict=True)
            obs = [{"observations": grid, "inventory": inventory} for grid, inventory in rows]
        views = [obs[agent] for agent in self.env.agents]
        seen = {"obs": _agents.stack(f"{self.name}: the observations", views), "alive": alive}
        if isinstance(obs, dict) and "world_state" in obs:
            seen["world_state"] = obs["world_state"]
        else:
            world = getattr(self.env, "get_world_state", lambda _: views)(state)
            parts = [jnp.ravel(x) for x in jax.tree.leaves(world)]
            seen["world_state"] = jnp.concatenate(parts)
        if isinstance(self.space, Discrete) and len(self.space.shape) == 1:
            seen["action_mask"] = _agents.stack(f"{self.name}: the masks", self._masks(state))
        return seen

    def _masks(self, state: PyTree) -> list[jax.Array]:
        allowed = None
        if hasattr(self.env, "get_legal_moves"):  # Hanabi
            allowed = self.env.get_legal_moves(state)
        elif "JaxNav" not in self.kinds:  # which returns two ones, whatever its actions are
            with contextlib.suppress(NotImplementedError):
                allowed = self.env.get_avail_actions(state)
        assert isinstance(self.space, Discrete)
        masks = []
        for agent, n in zip(self.env.agents, self.space.n.tolist(), strict=True):
            mask = jnp.ones(n, bool) if allowed is None else jnp.asarray(allowed[agent], bool)
            if mask.shape != (n,):
                raise ValueError(f"{self.name}: {agent} has {n} actions, but a mask {mask.shape}.")
            masks.append(mask)
        return masks


def from_jaxmarl(
    env: Any, *, info_keys: Iterable[str] = (), done_terminates: bool = False, **options: Any
) -> Env:
    """Adapts a JaxMARL environment, with its agents on one axis in the order of its `agents`.

    Actions are `[agents, ...]` and rewards `[agents]`. An observation is a dict:

    - `"obs"`: `[agents, ...]`. An agent that sees less than another is padded with zeros.
    - `"world_state"`: the environment's own, or else all the agents' observations in one vector.
    - `"action_mask"`: `[agents, actions]`, if each agent makes one discrete choice.
    - `"alive"`: `[agents]`. `~step.next_obs["alive"]` is each agent's own `terminated`.

    Episodes are as long as in JaxMARL. The time limit is a truncation, unless the episode would
    have ended on that step anyway.

    Args:
        env: A JaxMARL id such as `"MPE_simple_spread_v3"`, or an environment. JaxMARL's log
            wrappers are taken off. Any other wrapper must implement `step_env`.
        info_keys: The entries of the environment's `info` to keep in each Transition.
        done_terminates: Says that every end of a game of your own is a termination. Otherwise
            the game needs its time limit as `self.max_steps`.
        **options: With an id, arguments of the environment's constructor, such as `max_steps`.
    """
    jaxmarl = _load_quietly()
    if isinstance(env, str):
        name = env
        given = options | {"auto_reset": False} if name in _MABRAX_IDS else options
        env = _adapter.make("jaxmarl", name, jaxmarl.registered_envs, jaxmarl.make, **given)
        identity = _adapter.identity(name, options, env)
    else:
        _adapter.refuse_options(options)
        while type(env).__name__ in _LOG_WRAPPERS and _adapter.comes_from(env, "jaxmarl"):
            env = env._env
        identity = env
        name = type(_adapter.layers(env, "_env")[-1]).__name__
    layers = _adapter.layers(env, "_env")
    if not isinstance(layers[-1], jaxmarl.environments.MultiAgentEnv):
        raise TypeError(f"env must be a JaxMARL id or environment, got {type(env).__name__}.")
    for layer in layers:
        _check_steps_without_reset(name, layer)
    kinds = frozenset(_adapter.class_names(layers[-1]))
    with _adapter.constructing():
        space = _agents.joint_space(name, [env.action_space(agent) for agent in env.agents])
    env = _adapter.with_32_bits(env)
    later = _adapter.with_later_limit(env, "max_steps")
    is_known = kinds & {"HanabiEnv", "MABraxEnv", *_ROUNDS, *_EXTRA_STEPS}
    if done_terminates and is_known:
        raise ValueError(f"done_terminates is for a game of your own: {name}'s ends are known.")
    if later is None and not (is_known or done_terminates):
        raise ValueError(
            f"{name} has no max_steps by which to tell its time limit from termination. Keep the "
            "limit in a plain attribute of that name. If it has no limit, or reaching it is meant "
            "to terminate, give from_jaxmarl done_terminates=True."
        )
    later = None if done_terminates else later
    identity = (identity, done_terminates)
    traits: dict[str, Any] = {"agents": tuple(map(str, env.agents)), "is_32_bit": True}
    return _env.new(_JaxMarl(env, identity, info_keys, kinds, space, later, name=name, **traits))


def _load_quietly() -> ModuleType:
    """Imports JaxMARL, which otherwise prints, and points `sys.stdout` away from a notebook."""
    streams = {name: getattr(sys, name) for name in ("stdout", "stderr", "__stdout__")}
    if "jaxmarl" not in sys.modules:
        vars(sys).update(dict.fromkeys(["stdout", "__stdout__"], io.StringIO()))
    try:
        return _adapter.load("jaxmarl", "jaxmarl", is_32_bit=True)
    finally:
        vars(sys).update(streams)


def _check_steps_without_reset(name: str, layer: Any) -> None:
    """Refuses a layer that works through `step`, which the adapter skips by calling `step_env`."""
    for members in map(vars, (layer, *type(layer).__mro__)):
        if "step_env" in members:
            break
        if members.keys() & {"step", "batch_step"}:
            raise ValueError(
                f"{name}: {type(layer).__name__} works through step, which resets and loses the "
                "final observation. Implement step_env instead, or leave it out and use "
                "envs.map_obs or envs.with_state."
            )
    if "MABraxEnv" in _adapter.class_names(layer) and layer.auto_reset:
        raise ValueError(f"{name} loses its final observations. Make it with auto_reset=False.")
