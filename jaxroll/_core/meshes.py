"""Where a state's leaves lie on a mesh."""

from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxroll._core.state import State
from jaxroll._core.trees import AxisName


def env_specs(state: State, axis_name: AxisName) -> Any:
    """Returns `state` with each leaf replaced by a spec that splits its environment axis."""
    runs = state._run_axes()

    def spec(axis: int) -> PartitionSpec:
        return PartitionSpec() if axis < 0 else PartitionSpec(*[None] * (runs + axis), axis_name)

    return jax.tree.map(spec, state._env_axes())
