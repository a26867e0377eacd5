"""Tells the curves of a figure apart, and says what they show."""

import textwrap
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

_MAX_LEGEND = 20
_BESIDE: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "small"}
NOTE = "jaxroll_note"  # marks a curve's line and the caption, which later calls look for


class Note(NamedTuple):
    """What a figure says of one curve."""

    name: str
    task: str | None
    seeds: int
    flaws: list[str]
    meanings: list[str]  # a sentence for each kind of mark


def explain(ax: Axes) -> None:
    """Writes the legend and the caption, for the curves of this call and of earlier ones."""
    notes: dict[Any, Note] = {x: vars(x)[NOTE] for x in ax.lines if NOTE in vars(x)}
    tasks = list(dict.fromkeys(note.task for note in notes.values()))
    entries = dict(zip(*ax.get_legend_handles_labels(), strict=True))
    for line, note in notes.items():
        task = note.task if len(tasks) > 1 and note.task and note.task not in note.name else ""
        if line in entries or note.flaws or (task and not note.name):
            name = ", ".join(filter(None, [task, note.name]))
            details = ", ".join([_seeds([note.seeds]), *note.flaws])
            entries[line] = _literal(f"{name} ({details})" if name else details)
    if len(entries) > _MAX_LEGEND // 2:
        ax.legend(*zip(*entries.items(), strict=True), **_BESIDE)
    elif entries.keys() & notes.keys():
        ax.legend(*zip(*entries.items(), strict=True))

    # The caption is apart from the title and the legend, which callers often replace.
    named = [task for task in tasks if task]
    subject = named if len(named) <= 3 else [f"{len(named)} tasks"]
    subject.append(_seeds([note.seeds for note in notes.values()]))
    if len(notes) > 1:
        subject[-1] += " a curve"
    meanings = dict.fromkeys(x for note in notes.values() for x in note.meanings)
    caption = " ".join([", ".join(subject) + ".", *meanings])
    for text in list(ax.texts):
        if text.get_gid() == NOTE:
            text.remove()
    below: Any = {"xycoords": ax.xaxis.label, "xytext": (0, -4), "textcoords": "offset points"}
    font: Any = {"ha": "center", "va": "top", "fontsize": "small", "parse_math": False}
    ax.annotate(textwrap.fill(caption, 90), (0.5, 0), gid=NOTE, color="0.3", **below, **font)


def _seeds(counts: list[int]) -> str:
    span = " to ".join(map(str, sorted({min(counts), max(counts)})))
    return f"{span} seed" if span == "1" else f"{span} seeds"


def _literal(text: str) -> str:
    """Escapes text, or matplotlib would typeset $...$ and hide a label that starts with _."""
    return ("\u200b" if text.startswith("_") else "") + text.replace("$", r"\$")


def style(index: int, count: int, name: str) -> dict[str, Any]:
    """Gives each of many curves a colour of its own. Of very many, the legend names only some."""
    keywords: dict[str, Any] = {}
    if count > _MAX_LEGEND:
        keywords["color"] = colormaps["viridis"](index / (count - 1))
    elif count > _MAX_LEGEND // 2:
        keywords["color"] = colormaps["tab20"](index)
    if name and index in np.linspace(0, count - 1, min(count, _MAX_LEGEND)).round():
        keywords["label"] = _literal(name)
    return keywords
