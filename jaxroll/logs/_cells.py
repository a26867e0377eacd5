"""Encodes values as CSV cells, and decodes them."""

import csv
import io
import re

import numpy as np

QUOTED = re.compile(r'"(?:[^"]|"")*+"')
# A spreadsheet runs these as formulas, or a reader turns them into numbers and booleans.
_NEEDS_APOSTROPHE = re.compile(
    r"'*\s*(?:[=+\-@\t]|(?:true|false|nan|inf|infinity|\.?\d[\d.,\s]*+(?:e[+-]?\d+)?)\s*$)",
    re.IGNORECASE,
)
_NEEDS_QUOTES = re.compile(r'[,;|"\t]|^\s|\s$')
# With these replaced a row is always one line, so a torn row can be told from a whole one.
_TO_SYMBOLS = str.maketrans("\0\n\r", "␀␊␍")
_FROM_SYMBOLS = str.maketrans("␀␊␍", "\0\n\r")
_UNSTORABLE = re.compile("[␀␊␍\ud800-\udfff]")


def check(text: str) -> None:
    """Refuses text that would be read back as other text."""
    found = _UNSTORABLE.search(text)
    if found:
        raise ValueError(
            f"Cannot write {text[:80]!r} to a CSV log: {found[0]!r} would not be read back. "
            "Replace that character."
        )


def escape_surrogates(value: object) -> object:
    """Escapes the lone surrogates in text, as in a file name that was not UTF-8."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def encode(value: object) -> str:
    """Returns the cell for a Python scalar. None is an empty cell."""
    if value is None:
        return ""
    if not isinstance(value, str):
        return str(value)
    check(value)
    text = value.translate(_TO_SYMBOLS)
    if _NEEDS_APOSTROPHE.match(text):
        text = "'" + text
    if not _NEEDS_QUOTES.search(text):
        return text
    cell = io.StringIO()
    csv.writer(cell, quoting=csv.QUOTE_ALL, lineterminator="").writerow([text])
    return cell.getvalue()


def encode_column(values: np.ndarray) -> list[str]:
    """Returns a cell per value, with the fewest digits that give the same number back."""
    if values.dtype == np.float32:
        # Python prints floats several times faster than NumPy, but as float64, which is as
        # short only for round numbers. Returns usually are round.
        with np.errstate(all="ignore"):
            if not np.all((values * 4 % 1 == 0) & (abs(values) < 1e6)):
                return values.astype(str).tolist()
    return list(map(repr if values.dtype.kind in "biuf" else encode, values.tolist()))


def split(line: str, delimiter: str) -> list[str]:
    """Returns the cells of one row. Raises csv.Error if its quotes are broken."""
    if '"' not in line:
        return line.split(delimiter)
    # The csv module allows no spaces around a quoted cell, and by default no cell over 128 KiB.
    spaces = rf"[^\S{delimiter}]*+"
    padded = rf"(?<![^{delimiter}]){spaces}({QUOTED.pattern}?)(?:{spaces}(?![^{delimiter}]))?"
    line = re.sub(padded, lambda cell: cell[1], line)
    limit = csv.field_size_limit(max(csv.field_size_limit(), len(line)))
    try:
        return next(csv.reader([line], delimiter=delimiter, strict=True))
    except csv.Error:
        raise csv.Error("its quotes do not pair up") from None
    finally:
        csv.field_size_limit(limit)


def decode(text: str) -> str:
    """Undoes what `encode` does to text, after `split` has removed the quotes."""
    if text.startswith("'") and _NEEDS_APOSTROPHE.match(text):
        text = text[1:]
    return text.translate(_FROM_SYMBOLS)
