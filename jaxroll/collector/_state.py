"""The collector's state."""

from typing import Any

import jax

from jaxroll import _step_ids
from jaxroll._core import state
from jaxroll._core.trees import PyTree
from jaxroll.collector import _stagger
from jaxroll.envs import EnvState, _stepping
from jaxroll.transition import BAD_ACTIONS, MISMATCH


class Collector(state.State):
    """A batch of running environments, and the carry of a recurrent policy."""

    _obs: PyTree = state.field(env_axis=0)
    _env_state: PyTree = state.field(env_axis=0)
    _carry: PyTree = state.field(env_axis=0)
    _index: jax.Array = state.field(env_axis=0)  # among all shards; keys are derived from it
    _mismatches: jax.Array = state.field(env_axis=0)
    _bad_actions: jax.Array = state.newer(0, env_axis=0)
    _step_id: jax.Array = state.newer(_step_ids.STAMPED, env_axis=0)  # of the next step
    _initial_carry: PyTree = state.shared()
    _env_name: str = state.field(static=True)
    _origin: _stepping.Origin | None = state.field(static=True)  # None on the host
    # Only with `stagger=True`. `_stagger` describes them.
    _phase: jax.Array | None = state.newer(0, env_axis=0, default=None)
    _cut_in: jax.Array | None = state.newer(0, env_axis=0, default=None)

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

    @property
    def env_state(self) -> EnvState:
        """`[N, ...]` where the environments are, to read or to step by hand with `envs.step`."""
        if self._origin is None:
            raise TypeError(
                f"{self._env_name} runs on the host, and keeps its own state. Read it from the "
                "vector environment, as with get_attr."
            )
        counters = self._mismatches, self._bad_actions
        return EnvState(self._env_state, self._obs, *counters, self._origin)

    def _upgraded(self) -> "Collector":
        if self._phase is None:
            return self
        return self.replace(_phase=_stagger.phases(self._index, self.num_envs))

    def _run_axes(self) -> int:
        return self._index.ndim - 1

    def _settings(self) -> dict[str, Any]:
        return {"env": self._env_name, "num_envs": self.num_envs}

    def _stored(self) -> dict[str, PyTree]:
        return {
            "obs": self._obs,
            "env_state": self._env_state,
            "carry": self._carry,
            "initial_carry": self._initial_carry,
            "env_index": self._index,
            "mismatches": self._mismatches,
            "bad_actions": self._bad_actions,
            "step_id": self._step_id,
            "phase": self._phase,
            "cut_in": self._cut_in,
        }

    def faults(self) -> dict[str, Any]:
        """See `State.faults`."""
        return {MISMATCH: self._mismatches, BAD_ACTIONS: self._bad_actions}
