"""Writes the tables of a comparison in Markdown and in LaTeX."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxroll.compare import _statistics
from jaxroll.compare._report import Report

MARK = "Written by jaxroll compare, which may overwrite it."

_Table = list[list[str]]  # The first row is the heading, and the first column holds names.

_MAX_LATEX_ROWS = 30  # A tabular cannot break across pages.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
# With a backslash, some renderers would show the second group wrongly, or take it for a formula.
_MARKDOWN = {x: "\\" + x for x in "\\`*_|#"} | {x: f"&#{ord(x)};" for x in "[]<>&~^$"}
_GREEK = {
    x: unicodedata.name(x).split()[-1].replace("LAMDA", "LAMBDA").lower()
    for x in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
}
_LATEX = (
    {x: "\\" + x for x in "_%&$#{}"}
    # After a row's end, [ and * would be read as its options.
    | {x: f"{{{x}}}" for x in "[*"}
    | {
        "\\": r"\textbackslash{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
        "\N{MINUS SIGN}": "$-$",
    }
    # pdfLaTeX takes accented letters as they are, but not Greek ones.
    | {x: f"$\\{name.title() if x.isupper() else name}$" for x, name in _GREEK.items()}
)


def markdown(report: Report) -> str:
    """Returns the tables and the notes as a Markdown document."""
    blocks = [f"<!-- {MARK} -->"]
    for table in _tables(report):
        rows = [[_escaped(cell, _MARKDOWN) for cell in row] for row in table]
        rows.insert(1, ["---"] + ["---:"] * (len(rows[0]) - 1))
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(blocks + [_escaped(x, _MARKDOWN) for x in _notes(report)]) + "\n"


def latex(report: Report) -> str:
    r"""Returns the tables and the notes for `\input`. They need no package."""
    blocks = [f"% {MARK}"]
    for table in _tables(report):
        heading, *rows = (" & ".join(map(_latex_cell, row)) + r" \\" for row in table)
        begin = r"\noindent{\footnotesize\setlength{\tabcolsep}{2pt}\begin{tabular}"
        begin += "{@{}l" + "r" * (len(table[0]) - 1) + "@{}}"
        for start in range(0, len(rows), _MAX_LATEX_ROWS):
            body = rows[start : start + _MAX_LATEX_ROWS]
            lines = [begin, r"\hline", heading, r"\hline", *body, r"\hline", r"\end{tabular}}"]
            blocks.append("\n".join([*lines, r"\par\medskip"]))
    return "\n\n".join(blocks + [_latex_cell(x) for x in _notes(report)]) + "\n"


def _escaped(text: str, escapes: dict[str, str]) -> str:
    return "".join(escapes.get(x, x) for x in _CONTROL.sub(" ", text))


def _latex_cell(text: str) -> str:
    text = re.sub(r"(?<![^ (\[])-(?=\d)", "\N{MINUS SIGN}", unicodedata.normalize("NFC", text))
    return re.sub(r"([-',])(?=\1)", r"\1{}", _escaped(text, _LATEX))  # Pairs become ligatures.


def _notes(report: Report) -> list[str]:
    cells = "A task's cell has the mean ± the standard deviation of its seeds, and their number."
    if report.bounds is not None:
        cells += " The aggregates are of scores normalized so that low is 0 and high is 1."
    return [cells, *report.notes]


def _tables(report: Report) -> list[_Table]:
    cells = report.scores.table.groupby(["task", "method"])["score"].agg(_seeds)
    by_task = [["Task", *report.methods]]
    by_task += [[task, *cells[task][report.methods]] for task in report.tasks]
    if report.bounds is not None:
        by_task[0] += ["Low", "High"]
        for row in by_task[1:]:
            row += [f"{x:.6g}" for x in report.bounds[row[0]]]

    figures = report.aggregates.set_index("method")[["value", "low", "high"]]
    overall = [["Method", *_statistics.STATISTICS.values()]]
    size = figures["value"].abs().max()
    for method in report.methods:
        overall.append([method, *(_interval(x, size) for x in figures.loc[[method]].to_numpy())])
    chances = [["Methods", "Probability of improvement"]]
    chances += [[f"{a} over {b}", _interval(x, 1)] for (a, b), x in report.pairs.items()]
    return [by_task, overall, chances] if report.pairs else [by_task, overall]


def _seeds(scores: pd.Series) -> str:
    sound = scores.dropna().to_numpy()
    lost = len(scores) - len(sound)
    count = f"({len(sound)}, and {lost} diverged)" if lost else f"({len(sound)})"
    figures = [sound.mean(), sound.std(ddof=1)] if len(sound) > 1 else sound.tolist()
    size = max(map(abs, figures), default=0)
    return f"{' ± '.join(_rounded(x, size) for x in figures)} {count}".lstrip()


def _interval(figures: Sequence[float], size: float) -> str:
    texts = [_rounded(x, size) for x in figures if not np.isnan(x)]
    return "{} ({}, {})".format(*texts) if len(texts) == 3 else "".join(texts) or "n/a"


def _rounded(number: float, size: float) -> str:
    """Rounds to the decimals that give a number of this size three digits."""
    decimals = int(np.clip(2 - np.floor(np.log10(size or 1)), 0, 12))
    return f"{number:z.{decimals}f}"
