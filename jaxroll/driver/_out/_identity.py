"""What a checkpoint notes of its run, so that an edited one is not resumed by mistake."""

import sys
from pathlib import Path
from typing import Any

import jax

from jaxroll._core import state as states
from jaxroll._core import trees
from jaxroll.driver._chunks import _chunk
from jaxroll.driver._chunks._trace import Trace
from jaxroll.driver._out import _config, _fingerprint, _setup

_SHOWN = 5


def of_run(
    config: dict[str, Any] | None, state: Any, trace: Trace | None, start: int
) -> dict[str, Any]:
    """Returns what a checkpoint notes, for `refuse_changes`. These names are stored."""
    leaves = jax.tree.leaves(state)
    in_monitors = set(jax.tree.leaves(list(_chunk.monitors(trees.numbered(state)).values())))
    rest = sorted(set(range(len(leaves))) - in_monitors)
    # The monitors are hashed apart, since a run may go on with another capacity.
    shapes = [(leaves[i].shape, str(leaves[i].dtype)) for i in rest]
    settings = list(map(states.settings, _chunk.monitors(state).values()))
    return {
        "config": config,
        "setup": _setup.digest(state),
        "shapes": [_fingerprint.digest(x) for x in (shapes, settings)],
        "update": trace and [_fingerprint.of_update(trace, x) for x in (set(rest), in_monitors)],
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
    # `checkpoint.restore` refuses other shapes by name, and no `resume="changed"` would help.
    edits = _edits(saved, now) if saved["shapes"][0] == now["shapes"][0] else []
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
            f"The run in {out} was saved with other versions or devices. Resuming, without telling "
            "whether its code or first state has been edited.",
            file=sys.stderr,
        )


def _edits(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    edits = []
    parts = 2 if saved["shapes"] == now["shapes"] else 1
    if saved["update"] and now["update"] and saved["update"][:parts] != now["update"][:parts]:
        edits.append("update computes something else, or closes over other values")
    if saved["start"] == now["start"]:
        names = (name for name, x in now["state"].items() if saved["state"].get(name, x) != x)
        edits += [f"the first {name} has other values" for name in names]
    return edits
