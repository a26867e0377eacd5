"""What a checkpoint notes of its run, so that an edited one is not resumed by mistake."""

import sys
from pathlib import Path
from typing import Any

import jax

from jaxroll._core import state as states
from jaxroll.driver._chunks import _chunk
from jaxroll.driver._chunks._trace import Trace
from jaxroll.driver._out import _config, _fingerprint, _setup

_SHOWN = 5


def of_run(
    config: dict[str, Any] | None, state: Any, trace: Trace | None, start: int
) -> dict[str, Any]:
    """Returns what a checkpoint notes, for `refuse_changes`. These names are stored."""
    # A monitor's capacity may change. `checkpoint.restore` refuses other shapes, and by name.
    monitors = list(map(states.settings, _chunk.monitors(state).values()))
    shapes = [(x.shape, str(x.dtype)) for x in jax.tree.leaves(state)]
    return {
        "config": config,
        "setup": _fingerprint.digest(_setup.digest(state), monitors, shapes),
        "update": None if trace is None else _fingerprint.of_update(trace),
        "start": start,
        "state": _fingerprint.of_state(state),
    }


def refuse_changes(out: Path | None, saved: dict[str, Any], now: dict[str, Any]) -> None:
    """Raises if a run is resumed with another config, update or first state."""
    changes = []
    if saved["config"] is not None and now["config"] is not None:
        # A script's own `--resume` flag is in its config, and is given only the second time.
        old, new = (x["config"] | {"resume": None} for x in (saved, now))
        changes += _config.differences("config", old, new)
    edits = _edits(saved, now)
    if saved["setup"] == now["setup"]:
        changes += edits
    if changes:
        raise ValueError(
            f"The run in {out} has changed since it was saved: {'; '.join(changes[:_SHOWN])}. Use "
            'another folder or overwrite=True, or pass resume="changed" to go on from the saved '
            "state, with the values that it holds."
        )
    if edits:
        print(
            f"The run in {out} was saved with other versions, devices or sizes, so edits of its "
            "code or first state cannot be told.",
            file=sys.stderr,
        )


def _edits(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    edits = []
    if saved["update"] and now["update"] and saved["update"] != now["update"]:
        edits.append("update computes something else, or closes over other values")
    if saved["start"] == now["start"]:
        names = (name for name, x in now["state"].items() if saved["state"].get(name, x) != x)
        edits += [f"the first {name} has other values" for name in names]
    return edits
