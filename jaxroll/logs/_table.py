"""Parses the rows of a log into a DataFrame, leaving out the damaged ones.

A clean file goes straight through pandas. Any other is checked line by line and respelled as a
clean one first, so both get the same dtypes.
"""

import csv
import functools
import io
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd

from jaxroll.logs import _cells
from jaxroll.logs._source import Source

_DELIMITERS = ",;\t|"
_MISSING = ["", "nan", "NaN", "-nan"]
_FINITE = r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?"
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]*,[0-9]+(?:[eE][+-]?[0-9]+)?")
_DECIMAL_POINT = re.compile(r"[+-]?[0-9]*\.[0-9]+(?:[eE][+-]?[0-9]+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_NUMBER_LIKE = re.compile(r"-?[0-9]+(?:[,\xa0\u202f][0-9]{3})*(?:\.[0-9]+)?(?:e[+-]?[0-9]+)?")
_CELL = re.compile(r'"((?:[^"]|"")*+)"')


class Kind(NamedTuple):
    """What every cell of a required column has to be."""

    description: str
    pattern: re.Pattern[str]
    dtype: type


NUMBER = Kind("a number", re.compile(rf"{_FINITE}|[+-]?(?i:nan|inf|infinity)"), np.float64)
FINITE = Kind("a finite number", re.compile(_FINITE), np.float64)
# Not 1.000 or 1,000: those may be a thousand.
WHOLE = Kind("a whole number", re.compile(r"\+?[0-9]{1,15}(?:[.,](?:0{1,2}|0{4,}))?"), np.int64)


class _Layout(NamedTuple):
    names: list[str]
    delimiter: str
    padded: bool
    required: Mapping[str, Kind]


def empty(required: Mapping[str, Kind]) -> pd.DataFrame:
    """Returns a table with no rows."""
    return pd.DataFrame({name: np.empty(0, kind.dtype) for name, kind in required.items()})


def split(line: str, delimiter: str) -> list[str]:
    """Returns the cells of one row. Raises csv.Error if its quotes are broken."""
    if '"' not in line:
        return line.split(delimiter)
    # Not csv.reader, which limits the size of a cell process-wide and allows no padding.
    cells, start = [], 0
    while start <= len(line):
        end = _find(line, delimiter, start)
        cell = line[start:end]
        if cell.lstrip().startswith('"'):
            quoted = _CELL.match(line, line.index('"', start))
            if (
                not quoted
                or line[quoted.end() : (end := _find(line, delimiter, quoted.end()))].strip()
            ):
                raise csv.Error("its quotes do not pair up")
            cell = quoted[1].replace('""', '"')
        cells.append(cell)
        start = end + 1
    return cells


def _find(line: str, delimiter: str, start: int) -> int:
    index = line.find(delimiter, start)
    return len(line) if index < 0 else index


def read_csv(source: Source, required: Mapping[str, Kind]) -> pd.DataFrame:
    """Reads a line of column names and the rows under it."""
    line = source.next_line()
    if line is None:
        return empty(required)
    layout = _layout(source, line, required)
    frame = _read_clean(source, layout)
    if frame is not None:
        lines: Sequence[int] = range(source.line, source.line + len(frame))
    else:
        rows = dict(_respelled_rows(source, layout))
        if len(layout.names) == 1 and source.num_dropped > len(rows):
            raise source.error(
                source.line - 1,
                f"expected column names, found {line[:80]!r}; remove what stands above them",
            )
        if not rows:
            return empty({name: required.get(name, NUMBER) for name in layout.names})
        frame, lines = _parse(io.StringIO("".join(rows.values()))), list(rows)
    frame.columns = pd.Index(layout.names)
    for name in layout.names:
        if name in required:
            frame[name] = frame[name].astype(required[name].dtype)
        elif frame[name].dtype == "str":
            texts = frame[name].dropna().unique().tolist()
            if (odd := _misspelt_number(texts)) is not None:
                warnings.warn(
                    f"{source.path}, line {lines[int((frame[name] == odd).argmax())]}: "
                    f"{odd[:40]!r} is not a plain number, so all of {name!r} is read as text",
                    stacklevel=4,
                )
            frame[name] = frame[name].map({text: _cells.decode(text) for text in texts})
    return frame


def _misspelt_number(texts: Sequence[str]) -> str | None:
    """Returns the cell that kept a column of numbers from being read as one, if that happened."""
    if not any(map(_NUMBER_LIKE.fullmatch, texts)):
        return None
    return next((t for t in texts if "," in t or not NUMBER.pattern.fullmatch(t.strip())), None)


def read_json_lines(source: Source, required: Mapping[str, Kind]) -> pd.DataFrame:
    """Reads a JSON object from each line."""
    rows = []
    for number, line in enumerate(source.lines(), source.line):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            source.drop(number, "not a JSON object")
        elif fault := _wrong_cell({n: str(row.get(n, "")) for n in required}, required):
            source.drop(number, fault)
        else:
            rows.append(row | {n: float(str(row[n]).replace(",", ".")) for n in required})
    if not rows:
        return empty(required)
    return pd.DataFrame(rows).astype({name: kind.dtype for name, kind in required.items()})


def _layout(source: Source, line: str, required: Mapping[str, Kind]) -> _Layout:
    unquoted = _CELL.sub("", line)
    delimiter = max(_DELIMITERS, key=unquoted.count)
    try:
        cells = split(line, delimiter)
    except csv.Error as error:
        raise source.error(source.line - 1, f"expected column names, but {error}") from None
    padded = delimiter + " " in unquoted or " " + delimiter in unquoted
    names = [_cells.decode(cell.strip() if padded else cell) for cell in cells]
    names = [n.strip().lower() if _stands_for(n, names, required) else n for n in names]
    while names and not names[-1]:
        names.pop()
    names = [name or f"Unnamed: {i}" for i, name in enumerate(names)]
    if len(set(names)) < len(names):
        raise source.error(source.line - 1, f"a column name is repeated in {line[:80]!r}")
    if not set(required) <= set(names):
        raise source.error(
            source.line - 1, f"expected the columns {', '.join(required)}, found {line[:80]!r}"
        )
    if "\0" in line or all(NUMBER.pattern.fullmatch(cell) for cell in cells):
        raise source.error(source.line - 1, f"expected column names, found {line[:80]!r}")
    return _Layout(names, delimiter, padded, required)


def _stands_for(name: str, names: Sequence[str], required: Mapping[str, Kind]) -> bool:
    plain = name.strip().lower()
    return plain in required and plain not in names


def _parse(file: IO[Any]) -> pd.DataFrame:
    start = file.tell()
    read: Any = functools.partial(
        pd.read_csv, header=None, skip_blank_lines=False, keep_default_na=False, na_values=_MISSING
    )
    # Parsing in pieces is much faster, but is only right if they agree on each column's type.
    with warnings.catch_warnings(action="error", category=pd.errors.DtypeWarning):
        try:
            return read(file)
        except pd.errors.DtypeWarning:
            file.seek(start)
            return read(file, low_memory=False)


def _read_clean(source: Source, layout: _Layout) -> pd.DataFrame | None:
    """Returns the rows if every line is a sound row in plain CSV, or else None."""
    data, offset = source.data, source.offset
    if layout.delimiter != "," or layout.padded or not layout.required or b"\0" in data:
        return None
    if data.endswith(b"\r\r\n"):
        data, offset = data[offset:].replace(b"\r\r\n", b"\n"), 0
    file = io.BytesIO(data)
    file.seek(offset)
    try:
        frame = _parse(file)
    except ValueError:
        return None
    # pandas raises on a long row, fills a short one with NaN, starts a row at a stray CR, and
    # joins lines at a stray quote.
    blocks = np.array_split(np.frombuffer(data, np.uint8, offset=offset), 1 + (len(data) >> 18))
    lines = sum(np.count_nonzero(block == ord("\n")) for block in blocks)  # faster than bytes.count
    if frame.shape != (lines, len(layout.names)) or frame.iloc[:, -1].hasnans:
        return None
    for name, kind in layout.required.items():
        column = frame.iloc[:, layout.names.index(name)].to_numpy()
        if column.dtype.kind not in ("i" if kind is WHOLE else "if"):
            return None
        if not (column >= 0 if kind is WHOLE else np.isfinite(column)).all():
            return None
    return frame


def _wrong_cell(row: Mapping[str, str], required: Mapping[str, Kind]) -> str | None:
    for name, kind in required.items():
        if not kind.pattern.fullmatch(row[name].strip()):
            return f"{name} is {row[name][:40]!r}, not {kind.description}"
    return None


def _cells_of(line: str, layout: _Layout) -> list[str]:
    """Returns the cells of a sound row, or raises csv.Error saying what is wrong with it."""
    if "\0" in line:
        raise csv.Error("it holds NUL bytes, as when two programs write one file")
    if "\r" in line and "\r" in _CELL.sub("", line):
        raise csv.Error("rows run together, as when two programs write one file")
    cells, width = split(line, layout.delimiter), len(layout.names)
    if len(cells) < width or "".join(cells[width:]).strip():
        raise csv.Error(f"{len(cells)} cell(s) for {width} columns in {line[:40]!r}")
    cells = [cell.strip() for cell in cells[:width]] if layout.padded else cells[:width]
    if fault := _wrong_cell(dict(zip(layout.names, cells, strict=True)), layout.required):
        raise csv.Error(fault)
    if cells == layout.names:
        raise csv.Error("it repeats the column names")
    return cells


def _is_row(line: str, layout: _Layout) -> bool:
    try:
        return bool(_cells_of(line, layout))
    except csv.Error:
        return False


def _sound_rows(source: Source, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    lines, index = source.lines(), 0
    while index < len(lines):
        line, number = lines[index], source.line + index
        index += 1
        if not line.strip(layout.delimiter + ' \t\r"'):
            continue
        if line.count('"') % 2:
            # A quoted cell may go on over lines, but a stray quote must not swallow sound rows.
            for end in range(index, len(lines)):
                if lines[end].count('"') % 2:
                    if _is_row(joined := "\n".join(lines[index - 1 : end + 1]), layout):
                        line, index = joined, end + 1
                    break
                if _is_row(lines[end], layout):
                    break
        try:
            yield number, _cells_of(line, layout)
        except csv.Error as error:
            source.drop(number, str(error))


def _respelled_rows(source: Source, layout: _Layout) -> Iterator[tuple[int, str]]:
    """Yields each sound row's line number, and the row as plain CSV with decimal points."""
    numeric = [i for i, name in enumerate(layout.names) if name in layout.required]
    # Elsewhere in a comma-separated file, "1,5" in quotes is more likely text than a number.
    candidates = numeric if layout.delimiter == "," else range(len(layout.names))
    marks: dict[str, tuple[int, str]] = {}
    certain = False  # that the mark is a decimal one
    for number, cells in _sound_rows(source, layout):
        for i in candidates:
            cell = cells[i].strip()
            if "," in cell and _DECIMAL_COMMA.fullmatch(cell):
                marks.setdefault(",", (number, cell))
                cells[i] = cell.replace(",", ".")
                certain = certain or not _THOUSANDS.fullmatch(cell)
            elif not (certain and "." in marks) and _DECIMAL_POINT.fullmatch(cell):
                marks.setdefault(".", (number, cell))
                certain = certain or layout.delimiter != ";" or not _THOUSANDS.fullmatch(cell)
        if len(marks) > 1:
            raise source.error(
                marks[","][0],
                f"{marks[','][1]!r} has a comma but {marks['.'][1]!r} on line {marks['.'][0]} has "
                "a point, so either may separate thousands; save the file with one decimal mark "
                "and no thousands separators",
            )
        for i in numeric:
            cells[i] = cells[i].strip().lower().replace(",", ".").removeprefix("+")
        yield number, '"' + '","'.join([cell.replace('"', '""') for cell in cells]) + '"\n'
    if marks and not certain:
        [(number, cell)] = marks.values()
        raise source.error(
            number,
            f"{cell!r} may have a decimal mark or a thousands separator, and no other cell tells "
            "which; save the file without thousands separators, or with other than 3 decimals",
        )
