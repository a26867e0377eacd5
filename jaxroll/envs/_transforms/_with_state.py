"""Showing the simulator's state in the observation: a part of it, or all of it for a search."""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax.numpy as jnp

from jaxroll._core import trees
from jaxroll._core.trees import PyTree
from jaxroll.envs import _env, _params
from jaxroll.envs._branches import Branch, Branching
from jaxroll.envs._dynamics import Outcome, checked_flags, conform
from jaxroll.envs._env import Env
from jaxroll.envs._params import Layer
from jaxroll.envs._stepping import EnvState, Origin
from jaxroll.envs._transforms import _shared
from jaxroll.envs._wrapper import NestsObs


@dataclasses.dataclass(frozen=True)
class _WithState(NestsObs):
    function: Callable[[PyTree], PyTree]

    def reset(self, key: chex.PRNGKey, params: Layer) -> tuple[PyTree, PyTree]:
        state, obs = super().reset(key, params)
        return state, self._observe(state, obs)

    def step(self, key: chex.PRNGKey, state: PyTree, action: PyTree, params: Layer) -> Outcome:
        out = super().step(key, state, action, params)
        after = conform(self, "state", out.state, state)
        return out._replace(next_obs=self._observe(after, out.next_obs))

    def _observe(self, state: PyTree, obs: PyTree) -> PyTree:
        seen = _shared.call("with_state: fn(raw)", self.function, self.raw(state))
        return {"obs": obs, "state": seen}


class _WithEnvState(Branching):
    def reset(self, key: chex.PRNGKey, params: Layer) -> tuple[PyTree, PyTree]:
        state, obs = super().reset(key, params)
        # "varied" holds no array. It remembers the names, which are part of the obs's structure.
        state = {**state, "varied": params.varied or {}}
        return state, self._observe(state, obs, params, False, False)

    def step(self, key: chex.PRNGKey, state: PyTree, action: PyTree, params: Layer) -> Outcome:
        before = sorted(state["varied"])
        now = sorted(params.varied or ())
        if before != now:
            raise ValueError(
                f"with_state: the running episodes began with their own values of {before}, but "
                f"env varies {now}. Give collector.init or envs.reset the same per_env names."
            )
        out = super().step(key, state, action, params)
        after = conform(self, "state", out.state, state)
        flags = checked_flags(self, out)
        return out._replace(next_obs=self._observe(after, out.next_obs, params, *flags))

    def _observe(self, state: PyTree, obs: PyTree, params: Layer, *flags: Any) -> PyTree:
        values = _params.by_name(params.inner) if params.varied else {}
        branch = Branch({name: values[name] for name in params.varied or ()}, *flags)
        origin = Origin.of(_env.new(self.inner), state["inner"])
        no_faults = jnp.uint32(0)
        seen = EnvState(state["inner"], obs, no_faults, no_faults, origin, trees.strong(branch))
        return {"obs": obs, "state": seen}


def with_state(env: Env, fn: Callable[[PyTree], PyTree] | None = None) -> Env:
    """Makes the observation `{"obs": obs, "state": state}`, for a search or a privileged critic.

    With no `fn`, `state` is an `EnvState`, from which a policy can search, as with mctx, MPC or
    MPPI. `envs.step` takes it, with `env` or with the result. It keeps its own values of `per_env`
    and `randomize`, so it can be repeated, vmapped or stored. Once its episode has ended, further
    steps leave it as it is, repeat the last flags, and have zero `reward` and `info`.

    Args:
        env: A compiled environment.
        fn: A pure function of the suite's own state, `EnvState.raw`, which returns arrays.
            `state` is then `fn(raw)`.

    Examples:
        >>> import jax
        >>> from jaxroll import envs
        >>> cartpole, key = envs.make("CartPole-v1"), jax.random.key(0)
        >>> int(envs.reset(envs.with_state(cartpole, lambda raw: raw.time), key).obs["state"])
        0
        >>> obs = envs.reset(envs.with_state(cartpole), key).obs
        >>> int(envs.step(obs["state"], cartpole, 1, key)[0].raw.time)
        1
    """
    instead = "a gymnasium.ObservationWrapper that reads self.unwrapped"
    if fn is None:
        instead += ". A search with envs.step needs a compiled environment"
    _shared.check_env("with_state", env, instead)
    if not env._dynamics.without_auto_reset().has_final_state:
        raise ValueError(
            f"with_state: {env.name}'s own step may reset it, and so lose an episode's final "
            "state. Pass an environment with step_env and no wrapper, or use envs.from_functions."
        )
    if fn is None:
        return _env.wrap(env, _WithEnvState)
    _shared.check_function("with_state: fn", fn)
    return _env.wrap(env, _WithState, function=fn)
