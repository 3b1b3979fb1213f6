"""Rows of CSV, TSV and plain text.

Arrow's reader closes a stray quote without a word, and can't give a malformed row its place among the others.
"""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from vllm_prism.inputs.records import MAX_ROW_CHARACTERS, PromptFinder, Record, TextFile, check_unique

Quoting = Literal["standard", "none"]

_DELIMITERS = ",;\t|"
# A file of one column has no delimiter, so its commas and semicolons are text.
_NO_DELIMITER = "\0"
_MAX_TITLE_LINES = 20
_ROWS_SAMPLED = 100
_IF_QUOTES_ARE_TEXT = "if this file's quotes are only text, pass --quoting none"


class Header(NamedTuple):
    """Line `number` of a file, read as its header. `is_spaced` says that a space follows each delimiter."""

    number: int
    cells: list[str]
    delimiter: str
    is_spaced: bool

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(file: TextFile, find_prompt: PromptFinder, is_plain_text: bool) -> tuple[Header | None, int]:
    """The header, and how many lines of title are above it. Plain text's must name the prompt."""
    filled = (
        _as_header(number, line, "\t" if is_plain_text else _DELIMITERS, find_prompt)
        for number, line in enumerate(file.lines(), 1)
        if line.strip(_DELIMITERS + " \r\n") and not re.fullmatch(r"sep=.\s*", line)
    )
    lines = list(itertools.islice(filled, _MAX_TITLE_LINES + 1))
    for index, header in enumerate(lines):
        if not find_prompt(header.cells) or (index and is_plain_text and header.width == 1):
            continue
        is_set_apart = not index or lines[index - 1].number < header.number - 1
        if is_set_apart or all(_is_title(line, header) for line in lines[:index]):
            return header, index
        raise ValueError(
            f"{file.place(header.number)} looks like the header, and so does line {lines[0].number}. Delete "
            "the lines above the header, or name the prompt's column with --column"
        )
    if is_plain_text or not lines:
        return None, 0
    # So that the complaint about the prompt's column lists the real ones.
    fullest = max(lines[:3], key=lambda line: line.width)
    return fullest if all(_is_title(line, fullest) for line in lines[: lines.index(fullest)]) else lines[0], 0


def _as_header(number: int, line: str, delimiters: str, find_prompt: PromptFinder) -> Header:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    splits = {own: next(csv.reader([line], delimiter=own, skipinitialspace=True)) for own in delimiters}
    best = max(splits, key=lambda own: (bool(find_prompt(splits[own])), len(splits[own])))
    if len(splits[best]) == 1:
        return Header(number, splits[best], _NO_DELIMITER, is_spaced=False)
    return Header(number, splits[best], best, is_spaced=line.count(best + " ") == line.count(best))


def _is_title(line: Header, header: Header) -> bool:
    """Not a row of the header's table: it has fewer cells, or its commas are those of a sentence."""
    spelling = line.delimiter, line.is_spaced
    return line.width < max(header.width, 2) or spelling != (header.delimiter, header.is_spaced)


def line_records(file: TextFile) -> Iterator[Record]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield Record({"prompt": line.rstrip()}, file.place(number))


def table_records(file: TextFile, header: Header, quoting: Quoting | None) -> Iterator[Record]:
    rows = _split(file, header, quoting)
    place, names, problem = next(rows)
    if problem:
        raise ValueError(problem)
    check_unique(filter(None, names), file.path)
    head = list(itertools.islice(rows, _ROWS_SAMPLED))
    # Some programs end each row with a delimiter. In only some rows, it shows a cell that was split.
    widths = [len(cells) for _, cells, _ in head if cells]
    most_cells = max(len(names), min(widths)) if len(widths) > 1 else len(names)
    for place, cells, problem in itertools.chain(head, rows):
        values = {
            name or f"column_{number}": cell
            for number, (name, cell) in enumerate(itertools.zip_longest(names, cells[: len(names)]), 1)
            if name or cell
        }
        if len(cells) > most_cells or any(cells[len(names) :]):
            problem = (
                f"{place} has more cells than the header ({len(cells)}, not {len(names)}); "
                f"put quotes around a cell that holds {header.delimiter!r}: {cells!r:.200}"
            )
        elif cells == names and len(names) > 1:
            problem = f"{place} repeats the header"
        yield Record(values if cells else {}, place, problem)


def _split(
    file: TextFile, header: Header, quoting: Quoting | None
) -> Iterator[tuple[str, list[str], str | None]]:
    """The place and cells of each row that is not blank, from the header on; or why it has none."""
    row_lines: list[str] = []

    def lines() -> Iterator[str]:
        for line in itertools.islice(file.lines(), header.number - 1, None):
            row_lines.append(line)
            yield line

    reader = csv.reader(
        lines(),
        delimiter=header.delimiter,
        skipinitialspace=header.is_spaced,
        quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL,
        strict=True,
    )
    while True:
        place = file.place(header.number + reader.line_num)
        row_lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(row_lines) > 1:
                # The rows that the quote swallowed can't be told apart.
                raise ValueError(
                    f"{place} opens a quote that is not closed properly ({error}); {_IF_QUOTES_ARE_TEXT}"
                ) from None
            yield place, [], f"{place} has a misplaced quote ({error}); {_IF_QUOTES_ARE_TEXT}"
            continue
        if quoting is None and _could_be_rows(row_lines, header):
            raise ValueError(
                f"{place} opens a quote that joins {len(row_lines)} lines, each of which could be a row. "
                f"If they are one row, pass --quoting standard; {_IF_QUOTES_ARE_TEXT}"
            )
        if cells == [""] or "".join(cells).strip():
            yield place, cells, None


def _could_be_rows(lines: list[str], header: Header) -> bool:
    """Many programs write TSV with no quoting. A line that starts with a tab is rather indented text."""
    if len(lines) == 1 or header.delimiter != "\t":
        return False
    return all(
        line.count("\t") == len(header.cells) - 1 and line[0] != "\t" for line in lines if line.strip()
    )
