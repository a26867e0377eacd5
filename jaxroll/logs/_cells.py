"""How one value is spelled in a CSV cell, and how text is got back from one."""

import re

import numpy as np

# A spreadsheet runs these as formulas, or a reader turns them into numbers and booleans.
_NOT_TAKEN_AS_TEXT = re.compile(
    r"'*\s*(?:[=+\-@\t]|(?:true|false|nan|inf|infinity|\.?\d[\d.,\s]*+(?:e[+-]?\d+)?)\s*$)",
    re.IGNORECASE,
)
_NEEDS_QUOTES = re.compile(r'[,;|"\t]|^\s|\s$')
# With these replaced a row is always one line, so a torn row can be told from a whole one.
_TO_SYMBOLS = str.maketrans("\0\n\r", "␀␊␍")
_FROM_SYMBOLS = str.maketrans("␀␊␍", "\0\n\r")


def encode(value: object) -> str:
    """Returns the cell for a Python scalar. None is an empty cell."""
    if value is None:
        return ""
    if not isinstance(value, str):
        return str(value)
    text = value.translate(_TO_SYMBOLS)
    if _NOT_TAKEN_AS_TEXT.match(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def encode_column(values: np.ndarray) -> list[str]:
    """Returns a cell per value, with the fewest digits that give the same number back."""
    if values.dtype == np.float32:
        # Python prints floats several times faster than NumPy, but as float64, which is as
        # short only for round numbers. Returns usually are round.
        with np.errstate(all="ignore"):
            if not np.all((values * 4 % 1 == 0) & (abs(values) < 1e6)):
                return values.astype(str).tolist()
    return list(map(repr if values.dtype.kind in "biuf" else encode, values.tolist()))


def decode(text: str) -> str:
    """Undoes what `encode` does to text, once the CSV quotes are off."""
    if text.startswith("'") and _NOT_TAKEN_AS_TEXT.match(text):
        text = text[1:]
    return text.translate(_FROM_SYMBOLS)
