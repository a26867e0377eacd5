"""Turning an update's metrics into a row for each run."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll import logs, monitor
from jaxroll._core import trees
from jaxroll.driver import _evaluation
from jaxroll.driver._chunks import _chunk
from jaxroll.logs import _flatten
from jaxroll.logs._labels import Labels
from jaxroll.monitor import _draining


def of_run(metrics: Any, run: int, shape: tuple[int, ...]) -> dict[str, Any]:
    """Returns the metrics of one of the runs. Those without the runs' axes belong to all."""
    index = np.unravel_index(run, shape)
    own = jax.tree.map(lambda x: x[index] if x.shape[: len(shape)] == shape else x, metrics)
    return dict(own)


def zeros(shapes: Any) -> Any:
    """Returns metrics of these shapes, as the host would get them."""
    return jax.tree.map(lambda x: (jnp if trees.is_key(x) else np).zeros(x.shape, x.dtype), shapes)


def check_names(
    state: Any, metrics: Any, evaluation: Any, labels: Labels, shape: tuple[int, ...]
) -> None:
    """Raises what writing the first row would, while nothing has been written."""
    row = of_run(_evaluation.joined(metrics, evaluation), 0, shape)
    logs.Logger(None, outputs=[]).log(row, 0)
    taken = {name for name, _ in _flatten.scalars(row)}
    for mon in _chunk.monitors(state).values() if labels else ():
        axes = len(_draining.runs_shape(mon))
        info = zeros(jax.eval_shape(trees.vmap(monitor.recent, axes), mon).info)
        for name, values in _flatten.arrays(info):
            taken.update(column for column, _ in _flatten.columns(name or "info", values, axes + 1))
    for name in taken & labels.keys():
        raise ValueError(
            f"The label {name!r} is named like a metric or an info value, and would share its "
            "column. Give one of them another name."
        )
