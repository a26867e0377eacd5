"""Parses the rows of a log into a DataFrame, leaving out the damaged ones.

A clean CSV file goes straight through pandas. Any other is checked line by line and rewritten as
a clean one first, so both get the same dtypes.
"""

from __future__ import annotations

import csv
import functools
import io
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from jaxroll.logs import _cells
from jaxroll.logs._labels import Labels
from jaxroll.logs._pandas import pd
from jaxroll.logs._read._source import Source

_MISSING = ["", "nan", "NaN", "-nan"]
_FINITE = r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?"
_DECIMAL = re.compile(r"[+-]?[0-9]*([.,])[0-9]+(?:[eE][+-]?[0-9]+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_NUMBER_LIKE = re.compile(rf"{_FINITE}|-?[0-9]+(?:[,\xa0\u202f][0-9]{{3}})+(?:[.,][0-9]+)?")
_WITH_UNIT = re.compile(rf"[$€£]{_FINITE}|{_FINITE}\s?(?:[%$€£]|[^\W\d]+(?:/[^\W\d]+)?)")


class ColumnType(NamedTuple):
    """What every cell of a required column has to be."""

    description: str
    pattern: re.Pattern[str]
    dtype: type


ColumnTypes = Mapping[str, ColumnType]
NUMBER = ColumnType("a number", re.compile(rf"{_FINITE}|[+-]?(?i:nan|inf|infinity)"), np.float64)
FINITE = ColumnType("a finite number", re.compile(_FINITE), np.float64)
# Not 1.000 or 1,000: those may be a thousand.
WHOLE = ColumnType("a whole number", re.compile(r"\+?[0-9]{1,15}([.,](00?|0{4,}))?"), np.int64)


def read(
    source: Source, required: ColumnTypes, labels: Labels, having: str | None = None
) -> pd.DataFrame:
    """Reads the rest of a log: JSON lines if its suffix says so, or column names and CSV rows.

    `labels` may mix numbers and text. If there is a column `having`, rows that do not give it are
    left out: in the frame, they would look like those that give NaN.
    """
    if source.path.suffix in (".json", ".jsonl"):
        return _read_json_lines(source, required, having)
    header = source.next_line()
    if header is None:
        return _empty(required)
    reader = _CsvReader(source, header, required)
    frame = reader.read_clean()
    if frame is None:
        frame = reader.read_line_by_line(having)
    if frame.empty:
        return _empty({name: required.get(name, NUMBER) for name in reader.names})
    frame.columns = pd.Index(reader.names)
    for name, dtype in zip(reader.names, frame.dtypes, strict=True):
        if name in required:
            if dtype != required[name].dtype:
                frame[name] = frame[name].astype(required[name].dtype)
        elif dtype.kind == "O" and is_text(frame[name]):
            texts = frame[name].dropna().unique().tolist()
            cell = None if name in labels else _malformed_number(texts)
            if cell is not None:
                warnings.warn(
                    f"{source.path}, line {(frame[name] == cell).idxmax()}: "
                    f"{cell[:40]!r} is not a plain number, so all of {name!r} is read as text",
                    stacklevel=4,
                )
            decoded = {text: _cells.decode(text) for text in texts}
            if name in labels:
                decoded = {x: _as_given(y, labels[name]) for x, y in decoded.items()}
            frame[name] = frame[name].map(decoded)
    frame.index = pd.RangeIndex(len(frame))
    return frame


def _as_given(text: str, values: Sequence[Any]) -> str:
    """Undoes an editor's changes to the spaces around a label, and to its case."""
    given = list(map(str, values))
    alike = (x for x in given if x.strip().casefold() == _cells.decode(text.strip()).casefold())
    return text if text in given else next(alike, text)


def is_text(column: pd.Series) -> bool:
    """Tells whether a column holds text. Its dtype does not say, in pandas 2."""
    return pd.api.types.infer_dtype(column) == "string"


def _empty(columns: ColumnTypes) -> pd.DataFrame:
    return pd.DataFrame({name: np.empty(0, kind.dtype) for name, kind in columns.items()})


def _read_json_lines(source: Source, required: ColumnTypes, having: str | None) -> pd.DataFrame:
    rows = []
    for number, line in enumerate(source.lines(), source.line):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        reason: str | None = "not a JSON object"
        if isinstance(row, dict):  # Text keeps its quotes here, so "1,234" is not a number.
            cells = {name: json.dumps(row[name]) if name in row else "" for name in required}
            reason = _invalid_cell(cells, required)
        if not reason:
            rows.append(row)
        elif line.strip():
            source.damaged[number] = reason
    rows = [row for row in rows if having in row] or rows
    dtypes = {name: kind.dtype for name, kind in required.items()}
    return pd.DataFrame(rows).astype(dtypes) if rows else _empty(required)


class _CsvReader:
    """Reads the rows under a line of column names, into a frame indexed by line number."""

    def __init__(self, source: Source, header: str, required: ColumnTypes) -> None:
        self._source = source
        self._header = header
        self._required = required
        self._error = functools.partial(source.error, source.line - 1)
        unquoted = _cells.QUOTED.sub("", header)
        self._delimiter = delimiter = max(",;\t|", key=unquoted.count)
        self._padded = delimiter + " " in unquoted or " " + delimiter in unquoted
        try:
            names = list(map(_cells.decode, self._split(header)))
        except csv.Error as error:
            raise self._error(f"expected column names, but {error}") from None
        absent = required.keys() - set(names)  # These may be in capitals, or have spaces around.
        names = [n.strip().lower() if n.strip().lower() in absent else n for n in names]
        while names and not names[-1]:
            names.pop()
        self.names = [name or f"Unnamed: {i}" for i, name in enumerate(names)]
        if len(set(self.names)) < len(names):
            raise self._error(f"a column name is repeated in {header[:80]!r}")
        if not required.keys() <= set(names):
            raise self._error(f"expected the columns {', '.join(required)}, found {header[:80]!r}")
        if "\0" in header or all(map(NUMBER.pattern.fullmatch, _cells.split(header, delimiter))):
            raise self._error(f"expected column names, found {header[:80]!r}")

    def _split(self, line: str) -> list[str]:
        cells = _cells.split(line, self._delimiter)
        return [cell.strip() for cell in cells] if self._padded else cells

    def read_clean(self) -> pd.DataFrame | None:
        """Returns the rows if every line is a valid row in plain CSV, or else None."""
        data = self._source.data
        offset = self._source.offset
        if self._delimiter != "," or self._padded or not self._required or b"\0" in data:
            return None
        if data.endswith(b"\r\r\n"):  # As the csv module writes on Windows without newline="".
            data = data[offset:].replace(b"\r\r\n", b"\n")
            offset = 0
        file = io.BytesIO(data)
        file.seek(offset)
        try:
            frame = _parse(file)
        except ValueError:
            return None
        # pandas raises on a long row, fills a short one with NaN, starts a row at a stray CR, and
        # joins lines at a stray quote. NumPy counts the lines faster than bytes.count does.
        blocks = np.array_split(np.frombuffer(data, np.uint8, offset=offset), 1 + (len(data) >> 18))
        lines = sum(np.count_nonzero(block == ord("\n")) for block in blocks)
        if frame.shape != (lines, len(self.names)) or frame[len(self.names) - 1].hasnans:
            return None
        for name, kind in self._required.items():
            column = frame[self.names.index(name)].to_numpy()
            if column.dtype.kind not in ("i" if kind is WHOLE else "if"):
                return None
            if not (column >= 0 if kind is WHOLE else np.isfinite(column)).all():
                return None
        frame.index = pd.RangeIndex(self._source.line, self._source.line + len(frame))
        return frame

    def read_line_by_line(self, having: str | None) -> pd.DataFrame:
        """Returns the valid rows, and tells the source which are damaged."""
        rows = dict(self._valid_rows())
        self._use_decimal_points(rows)
        if having in self.names:
            column = self.names.index(having)
            rows = {number: cells for number, cells in rows.items() if cells[column].strip()}
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_ALL).writerows(rows.values())
        if len(self.names) == 1 and (  # Then the one name may be a title above the real ones.
            len(self._source.damaged) > len(rows) or re.search("[;\t|]", text.getvalue())
        ):
            raise self._error(
                f"expected column names, found {self._header[:80]!r}; remove what stands above them"
            )
        text.seek(0)
        return _parse(text).set_axis(list(rows)) if rows else pd.DataFrame()

    def _valid_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yields each valid row's line number and cells."""
        lines = self._source.lines()
        start = 0
        while start < len(lines):
            number = self._source.line + start
            stop = self._row_end(lines, start) if lines[start].count('"') % 2 else start + 1
            line = "\n".join(lines[start:stop])
            start = stop
            try:
                if line.strip(self._delimiter + ' \t\r"'):
                    yield number, self._split_row(line)
            except csv.Error as error:
                self._source.damaged[number] = str(error)

    def _row_end(self, lines: list[str], start: int) -> int:
        """Returns the index after a row whose first line leaves a quote open."""
        # A quoted cell may span lines, but a stray quote must not swallow valid rows.
        for end in range(start + 1, len(lines)):
            if lines[end].count('"') % 2:
                return end + 1 if self._is_row("\n".join(lines[start : end + 1])) else start + 1
            if self._is_row(lines[end]):
                break
        return start + 1

    def _is_row(self, line: str) -> bool:
        try:
            return bool(self._split_row(line))
        except csv.Error:
            return False

    def _split_row(self, line: str) -> list[str]:
        """Returns the cells of a valid row, or raises csv.Error saying what is wrong with it."""
        if "\0" in line:
            raise csv.Error("it holds NUL bytes, as when two programs write one file")
        if "\r" in line and "\r" in _cells.QUOTED.sub("", line):
            raise csv.Error("rows run together, as when two programs write one file")
        cells = self._split(line)
        if len(cells) < len(self.names) or "".join(cells[len(self.names) :]).strip():
            raise csv.Error(f"{len(cells)} cell(s) for {len(self.names)} columns in {line[:40]!r}")
        cells = cells[: len(self.names)]
        reason = _invalid_cell(dict(zip(self.names, cells, strict=True)), self._required)
        if reason or cells == self.names:
            raise csv.Error(reason or "it repeats the column names")
        return cells

    def _use_decimal_points(self, rows: Mapping[int, list[str]]) -> None:
        """Turns decimal commas into points. Raises if a mark may be a thousands separator."""
        required = [i for i, name in enumerate(self.names) if name in self._required]
        # Elsewhere in a comma-separated file, "1,5" in quotes is more likely text than a number.
        columns = required if self._delimiter == "," else range(len(self.names))
        first: dict[str, tuple[int, str]] = {}  # The line and the cell where each mark first is.
        is_decimal = False
        for number, cells in rows.items():
            for i in columns:
                match = _DECIMAL.fullmatch(cells[i].strip())
                if match:
                    cell, mark = match.group(0, 1)
                    first.setdefault(mark, (number, cell))
                    ambiguous = mark == "," or self._delimiter == ";"
                    is_decimal = is_decimal or not (ambiguous and _MAYBE_THOUSANDS.fullmatch(cell))
                    cells[i] = cell.replace(",", ".") if mark == "," else cells[i]
            for i in required:
                cells[i] = cells[i].strip().lower().replace(",", ".").removeprefix("+")
        if len(first) > 1:
            raise self._source.error(
                first[","][0],
                f"{first[','][1]!r} has a comma but {first['.'][1]!r} on line {first['.'][0]} has "
                "a point, so either may separate thousands; save the file with one decimal mark "
                "and no thousands separators",
            )
        if first and not is_decimal:
            [(number, cell)] = first.values()
            raise self._source.error(
                number,
                f"{cell!r} may have a decimal mark or a thousands separator, and no other cell "
                "tells which; save the file without thousands separators, or with other than 3 "
                "decimals",
            )


def _parse(file: IO[Any]) -> pd.DataFrame:
    start = file.tell()
    parse: Any = functools.partial(
        pd.read_csv, header=None, skip_blank_lines=False, keep_default_na=False, na_values=_MISSING
    )
    # Parsing in chunks is much faster, but is only right if they agree on each column's type.
    with warnings.catch_warnings(action="error", category=pd.errors.DtypeWarning):
        try:
            return parse(file)
        except pd.errors.DtypeWarning:
            file.seek(start)
            return parse(file, low_memory=False)


def _invalid_cell(row: Mapping[str, str], required: ColumnTypes) -> str | None:
    """Says which required cell is not of its type, if any."""
    for name, kind in required.items():
        if not kind.pattern.fullmatch(row[name].strip()):
            return f"{name} is {row[name][:40]!r}, not {kind.description}"
    return None


def _malformed_number(texts: Sequence[str]) -> str | None:
    """Returns the cell that kept a column of numbers from being read as one, if that happened."""
    # Whole numbers with letters right after them are more likely labels, such as "7B" or "3m".
    if all(map(_WITH_UNIT.fullmatch, texts)) and not all(map(str.isalnum, texts)):
        return texts[0]
    if not any(map(_NUMBER_LIKE.fullmatch, texts)):
        return None
    return next((t for t in texts if "," in t or not NUMBER.pattern.fullmatch(t.strip())), None)
