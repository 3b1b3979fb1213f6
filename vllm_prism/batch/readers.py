"""Streams rows out of JSON Lines, CSV and Parquet files.

Ray's readers guess types, which turns an id of 007 into 7, and fail a whole file for one bad line.
"""

import csv
import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from vllm_prism.batch.prompts import PromptColumn
from vllm_prism.fingerprint import file_digest

MAX_LINE_CHARACTERS = 1 << 24
MAX_JSON_DEPTH = 64
ROWS_PER_TABLE = 1024

_FORMATS = {
    ".jsonl": "JSON Lines",
    ".ndjson": "JSON Lines",
    ".json": "JSON Lines",
    ".csv": "CSV",
    ".tsv": "CSV",
    ".parquet": "Parquet",
}
_DELIMITERS = ",;\t|"
# A file of one column has no delimiter, so its commas and semicolons are text.
_NO_DELIMITER = "\0"


class Record(NamedTuple):
    """One row of input.

    Attributes:
        problem: Why it could not be read, if so.
        json_text: The object as a JSON Lines file spelt it.
    """

    values: dict[str, Any]
    problem: str | None = None
    json_text: str | None = None


class Source:
    """A file, or a folder of files of one format in order of name. It can be read many times."""

    def __init__(self, path: Path, column: PromptColumn, encoding: str = "utf-8-sig") -> None:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        self.path, self.column, self.encoding = path, column, encoding
        self._root = path if path.is_dir() else path.parent
        found = sorted(self._visible_files()) if path.is_dir() else [path]
        self.files = [file for file in found if file.suffix.lower() in _FORMATS and file.is_file()]
        self.skipped = sorted(set(found) - set(self.files))
        formats = sorted({_FORMATS[file.suffix.lower()] for file in self.files})
        if not formats:
            raise ValueError(f"{path} must be a file ending in {', '.join(_FORMATS)}, or a folder of them")
        if len(formats) > 1:
            raise ValueError(f"{path} mixes {' and '.join(formats)} files; a folder must hold one format")
        self.format = formats[0]

    def rows(self) -> Iterator[Record]:
        if self.format == "Parquet":
            yield from (Record(values) for table in self.parquet_tables() for values in table.to_pylist())
            return
        for file in self.files:
            yield from self._csv_rows(file) if self.format == "CSV" else self._json_rows(file)

    def parquet_tables(self) -> Iterator[pa.Table]:
        for file in self.files:
            # Spark and pyarrow keep a partition's column in the folder's name alone.
            folders = file.relative_to(self._root).parent.parts
            partitions = dict(folder.split("=", 1) for folder in folders if "=" in folder)
            try:
                with pq.ParquetFile(file) as parquet:
                    _check_unique(parquet.schema_arrow.names, file)
                    for batch in parquet.iter_batches(ROWS_PER_TABLE):
                        table = pa.table(batch)
                        for name, value in partitions.items():
                            if name not in table.column_names:
                                table = table.append_column(name, pa.repeat(unquote(value), len(table)))
                        yield table
            except pa.ArrowException as error:
                raise ValueError(f"{file} can't be read as Parquet: {error}") from None

    def digest(self) -> str:
        return hashlib.sha256(b"".join(map(file_digest, self.files))).hexdigest()

    def stamps(self) -> list[tuple[int, ...]]:
        """They differ after any write, even one that has been undone."""
        return [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, self.files)]

    def _visible_files(self) -> Iterator[Path]:
        for file in self.path.rglob("*"):
            hidden = any(part.startswith((".", "_")) for part in file.relative_to(self.path).parts)
            if not hidden and (file.is_symlink() or not file.is_dir()):
                yield file

    def _lines(self, file: Path) -> Iterator[str]:
        try:
            with file.open(encoding=self.encoding, newline="") as stream:
                for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                    if len(line) > MAX_LINE_CHARACTERS:
                        raise ValueError(f"{file} line {number} has over {MAX_LINE_CHARACTERS:,} characters")
                    yield line
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"{file} can't be read as {self.encoding} ({error}); name its encoding with --encoding"
            ) from None

    def _place(self, file: Path, line: int) -> str:
        return f"{file.relative_to(self._root)} line {line}"

    def _json_rows(self, file: Path) -> Iterator[Record]:
        lines = ((number, line.strip()) for number, line in enumerate(self._lines(file), 1) if line.strip())
        for index, (number, text) in enumerate(lines):
            if index == 0 and text in ("[", "{"):
                raise ValueError(f"{file} is a JSON document, not JSON Lines; convert it with jq -c")
            try:
                values = json.loads(text)
                if not isinstance(values, dict):
                    raise ValueError(f"it is a {type(values).__name__}")
                _check_depth(values)
            except (ValueError, RecursionError) as error:
                cause = error.msg if isinstance(error, json.JSONDecodeError) else error
                yield Record(
                    {}, f"{self._place(file, number)} is not a JSON object ({cause}): {text[:200]!r}"
                )
            else:
                yield Record(values, json_text=text)

    def _csv_rows(self, file: Path) -> Iterator[Record]:
        csv.field_size_limit(MAX_LINE_CHARACTERS)
        delimiter, spaced, num_before_header = self._csv_layout(file)
        lines = itertools.islice(self._lines(file), num_before_header, None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        header: list[str] = []
        while True:
            start = reader.line_num + 1
            place = self._place(file, num_before_header + start)
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if reader.line_num > start or not header:
                    # The rows that the quote swallowed can't be told apart.
                    raise ValueError(f"{place} opens a quote that is not closed properly ({error})") from None
                yield Record({}, f"{place} has a misplaced quote ({error})")
                continue
            if not header:
                header = cells
                _check_unique([name for name in header if name], file)
            elif cells == [""] or "".join(cells).strip():
                yield _csv_row(header, cells, place)

    def _csv_layout(self, file: Path) -> tuple[str, bool, int]:
        """The header's delimiter, whether a space follows it, and how many lines precede the header."""
        for index, line in enumerate(self._lines(file)):
            if not line.strip(_DELIMITERS + " \r\n") or re.fullmatch(r"sep=.\s*", line):
                continue
            headers = {d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in _DELIMITERS}
            best = max(headers, key=lambda d: (bool(self.column.matches(headers[d])), len(headers[d])))
            if len(headers[best]) == 1:
                return _NO_DELIMITER, False, index
            return best, line.count(best + " ") == line.count(best), index
        return _NO_DELIMITER, False, 0


def _csv_row(header: list[str], cells: list[str], place: str) -> Record:
    values = {
        name or f"column_{number}": cell
        for number, (name, cell) in enumerate(itertools.zip_longest(header, cells[: len(header)]), 1)
        if name or cell
    }
    if any(extra := cells[len(header) :]):
        return Record(
            values, f"{place} has more cells than the header, perhaps for want of quotes: {extra!r}"
        )
    return Record(values)


def _check_depth(values: dict[str, Any]) -> None:
    level: list[Any] = [values]
    for _ in range(MAX_JSON_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
    raise ValueError(f"it is nested over {MAX_JSON_DEPTH} deep")


def _check_unique(columns: list[str], file: Path) -> None:
    for name, count in Counter(columns).items():
        if count > 1:
            raise ValueError(f"{file} has {count} columns named {name!r}; rename all but one")
