"""CSV files of buffers: the columns `id,lower,upper,size`, each live over `[lower, upper)`."""

import csv
import io
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from twinfer.errors import ArgumentError
from twinfer.placement.blocks import MemBlock

_COLUMNS = ("id", "lower", "upper", "size")
_SEPARATORS = ",;\t|: "
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,'’_\s])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")


@dataclass(frozen=True)
class _Sheet:
    """The cells of a file. A row's number, in messages, is its position plus one."""

    rows: list[list[str]]
    separator: str
    header: int

    @property
    def names(self) -> list[str]:
        return [cell.strip().lstrip("#").strip().casefold() for cell in self.rows[self.header]]


@dataclass(frozen=True)
class BufferTable:
    """`blocks[i]` has index i and is the buffer `ids[i]`.

    A buffer whose interval is empty is never live, so its block has no bytes.
    """

    ids: list[str]
    blocks: list[MemBlock]
    _sheet: _Sheet
    _positions: list[int]

    def with_offsets(self, offsets: Sequence[int]) -> str:
        """The file's text with `offsets` in its `offset` column, which is added if it is new."""
        sheet = self._sheet
        rows = [list(row) for row in sheet.rows]
        cells = dict(zip(self._positions, map(str, offsets), strict=True))
        if "offset" in sheet.names:
            column = sheet.names.index("offset")
        else:
            column = max(len(rows[position]) for position in [sheet.header, *cells])
            cells[sheet.header] = "offset"
        for position, cell in cells.items():
            row = rows[position]
            row += [""] * (column + 1 - len(row))
            row[column] = cell
        text = io.StringIO()
        csv.writer(text, delimiter=sheet.separator, lineterminator="\n").writerows(rows)
        return text.getvalue()


def read_table(path: str | os.PathLike[str]) -> BufferTable:
    """Read a table of buffers, or raise `ArgumentError` with the row and the cause."""
    try:
        return _read_buffers(_find_sheet(Path(path).read_bytes().decode("utf-8-sig")))
    except OSError as error:
        raise ArgumentError(f"{path}: cannot read the file: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{path}: it is not UTF-8 text; save it as UTF-8 ({error})") from error
    except ValueError as error:
        raise ArgumentError(f"{path}: {error}") from error


def _find_sheet(text: str) -> _Sheet:
    """Find the separator and the header, which is the first row that names all the columns."""
    text = text.removesuffix("\x1a").rstrip("\r\n")
    best, best_count = None, 0
    for separator in _SEPARATORS:
        # The blank row added here stays blank unless an open quote swallows it.
        rows = _split(text + "\n\n", separator)
        unclosed = rows.pop()
        for position in range(len(rows)):
            sheet = _Sheet(rows, separator, position)
            count = len(set(_COLUMNS).intersection(sheet.names))
            if count == len(_COLUMNS):
                if unclosed:
                    raise ValueError(f"row {len(rows) + 1}: a quote is never closed")
                return sheet
            if count > best_count:
                best, best_count = sheet, count
    wanted = f"the header must name the columns {', '.join(_COLUMNS)}"
    if best is None:
        raise ValueError(f"no header was found; {wanted}, in UTF-8 text")
    missing = ", ".join(repr(name) for name in _COLUMNS if name not in best.names)
    raise ValueError(f"row {best.header + 1}: missing column {missing}; {wanted}")


def _split(text: str, separator: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        return list(reader)
    except csv.Error as error:
        raise ValueError(f"row {reader.line_num}: {error}") from error


def _read_buffers(sheet: _Sheet) -> BufferTable:
    names = sheet.names
    for name in (*_COLUMNS, "offset"):
        if names.count(name) > 1:
            raise ValueError(f"row {sheet.header + 1}: there is more than one column {name!r}")
    ids: list[str] = []
    blocks: list[MemBlock] = []
    positions: list[int] = []
    for position in range(sheet.header + 1, len(sheet.rows)):
        row = [cell.strip() for cell in sheet.rows[position]]
        if _is_remark(row) or sheet.rows[position] == sheet.rows[sheet.header]:
            continue
        cells = dict(zip(names, row))
        try:
            if any(row[len(names) :]):
                raise ValueError(
                    f"it has {len(row)} cells but the header has {len(names)}; "
                    f"put quotes around any cell that holds {sheet.separator!r}"
                )
            blocks.append(_block(cells, len(blocks)))
        except ValueError as error:
            raise ValueError(f"row {position + 1}: {error}") from error
        ids.append(cells.get("id", ""))
        positions.append(position)
    if len(ids) > 2 and _is_total(ids[-1], blocks):
        del ids[-1], blocks[-1], positions[-1]
    return BufferTable(ids, blocks, sheet, positions)


def _is_remark(row: Sequence[str]) -> bool:
    """A blank row, a comment or a Markdown fence."""
    if not any(row):
        return True
    return row[0].startswith("# ") or (row[0].startswith(("#", "```")) and not any(row[1:]))


def _is_total(last_id: str, blocks: Sequence[MemBlock]) -> bool:
    """Whether the last row is a spreadsheet's sum of the others."""
    named_so = last_id.casefold() in ("total", "sum")
    return named_so and blocks[-1].mem_size == sum(block.mem_size for block in blocks[:-1])


def _block(cells: dict[str, str], index: int) -> MemBlock:
    lower, upper, size = (_integer(name, cells.get(name, "")) for name in _COLUMNS[1:])
    if size < 0:
        raise ValueError(f"the size is negative, {size}")
    if upper < lower:
        raise ValueError(f"the interval is reversed: upper, {upper}, is below lower, {lower}")
    if upper == lower:
        return MemBlock(lower, lower, 0, index=index)
    return MemBlock(lower, upper - 1, size, index=index)


def _integer(name: str, cell: str) -> int:
    """A whole number as people and spreadsheets write it, if it can be read in only one way."""
    if not cell:
        raise ValueError(f"{name} is empty")
    text = cell.removeprefix("'").replace("−", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", text):
        raise ValueError(
            f"{name} {cell!r} is ambiguous: the mark may set off thousands or decimals; "
            "write plain digits"
        )
    if re.fullmatch(r"0[xX][0-9a-fA-F]+", text):
        return int(text, 16)
    if grouped := _THOUSANDS.fullmatch(text):
        text = text.replace(grouped[1], "")
    if re.fullmatch(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d{1,2})?", text):
        number = Decimal(text.replace(",", "."))
        if number == number.to_integral_value():
            return int(number)
    raise ValueError(f"{name} {cell!r} is not an integer")
