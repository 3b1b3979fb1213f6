"""Streams the rows of a file or a folder, in any format.

Ray's readers guess types, which turns an id of 007 into 7, and fail a whole file for one bad line.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from vllm_prism.fingerprint import file_digest
from vllm_prism.inputs import delimited, folders
from vllm_prism.inputs.conversations import BadRow
from vllm_prism.inputs.json_files import json_records
from vllm_prism.inputs.records import COMPRESSIONS, Record, TextFile, check_unique
from vllm_prism.inputs.request import RowRequest
from vllm_prism.inputs.rows import RowReader

ROWS_PER_TABLE = 1024


class Source:
    """A file, or a folder of files of one format in order of name. It can be read many times.

    Attributes:
        notices: What was passed over, in words. Titles are added as they are met.
    """

    def __init__(
        self,
        path: Path,
        reader: RowReader,
        encoding: str = "utf-8-sig",
        quoting: delimited.Quoting | None = None,
        split: str | None = None,
    ) -> None:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        self.path, self.reader, self.encoding, self.quoting = path, reader, encoding, quoting
        self._root = path if path.is_dir() else path.parent
        found = sorted(folders.visible_files(path)) if path.is_dir() else [path]
        self.files = folders.data_files(found, reader.matches, encoding)
        skipped = sorted(set(found) - set(self.files))
        self.notices = dict.fromkeys(f"Skipping {file}: it is not data." for file in skipped)
        if not self.files:
            raise ValueError(
                f"{path} must be a file ending in {', '.join(folders.FORMATS)}, or a folder of them. "
                f"Text may be compressed as {', '.join(COMPRESSIONS)}. Save a spreadsheet as CSV UTF-8"
            )
        if split is not None:
            self.files = [file for file in self.files if folders.is_in_split(self._name(file), split)]
            if not self.files:
                raise ValueError(f"no file of {path} has --split {split} in its path")
        formats = sorted({str(folders.format_of(file)) for file in self.files})
        if len(formats) > 1:
            raise ValueError(
                f"{path} mixes {' and '.join(formats)} files; name a file, or a folder of one kind"
            )
        self.format = formats[0]
        self.is_columnar = self.format in folders.COLUMNAR
        if quoting and self.format not in ("CSV", "text"):
            raise ValueError(f"--quoting is for CSV and TSV, and {path} is {self.format}")

    def splits(self) -> list[str]:
        """Those of a dataset that the files' paths name."""
        if len(self.files) == 1:
            return []
        return sorted({split for file in self.files for split in folders.splits_of(self._name(file))})

    def rows(self) -> Iterator[Record]:
        for file in self.files:
            name = str(self._name(file))
            text = TextFile(file, name, self.encoding)
            if self.is_columnar:
                stored = (values for table in self._tables_of(file) for values in table.to_pylist())
                yield from (Record(values, f"{name} row {number}") for number, values in enumerate(stored, 1))
            elif self.format == "JSON":
                yield from json_records(text, self.reader.matches)
            else:
                yield from self._delimited_rows(text)

    def request(self, row: Record) -> RowRequest:
        """Raises `BadRow` if the row can't be answered, and `ValueError` if that spoils the whole input."""
        if row.problem:
            raise BadRow(row.problem)
        try:
            return self.reader.read(row.values)
        except ValueError as error:
            raise type(error)(f"{row.place}: {error}") from None

    def tables(self) -> Iterator[pa.Table]:
        """The rows of a columnar format, in their own types."""
        return (table for file in self.files for table in self._tables_of(file))

    def digest(self) -> str:
        return hashlib.sha256(b"".join(map(file_digest, self.files))).hexdigest()

    def stamps(self) -> list[tuple[int, ...]]:
        """They differ after any write, even one that has been undone."""
        return [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, self.files)]

    def _name(self, file: Path) -> Path:
        return file.relative_to(self._root)

    def _delimited_rows(self, file: TextFile) -> Iterator[Record]:
        header, num_titles = delimited.find_header(file, self.reader.matches, self.format == "text")
        if header is None:
            return delimited.line_records(file) if self.format == "text" else iter(())
        if num_titles:
            self.notices[f"The header is {file.place(header.number)}; the lines above it are skipped."] = None
        return delimited.table_records(file, header, self.quoting)

    def _tables_of(self, file: Path) -> Iterator[pa.Table]:
        # Spark and pyarrow keep a partition's column in the folder's name alone.
        partitions = dict(folder.split("=", 1) for folder in self._name(file).parent.parts if "=" in folder)
        try:
            for batch in _parquet_batches(file) if self.format == "Parquet" else _arrow_batches(file):
                check_unique(batch.schema.names, file)
                table = pa.table(batch)
                for name, value in partitions.items():
                    if name not in table.column_names:
                        table = table.append_column(name, pa.repeat(unquote(value), len(table)))
                yield table
        except pa.ArrowException as error:
            raise ValueError(f"{file} can't be read as {self.format}: {error}") from None


def _parquet_batches(file: Path) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(file) as parquet:
        yield from parquet.iter_batches(ROWS_PER_TABLE)


def _arrow_batches(file: Path) -> Iterator[pa.RecordBatch]:
    """The stream format, which `datasets.Dataset.save_to_disk` writes."""
    with pa.OSFile(str(file)) as stream:
        for batch in pa.ipc.open_stream(stream):
            yield from pa.table(batch).to_batches(ROWS_PER_TABLE)
