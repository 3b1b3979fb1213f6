"""Joins input rows to their results, as one JSON Lines file or a folder of Parquet parts."""

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from vllm_prism.batch.columns import SAMPLE_INDEX, Samples, added_schema, joined
from vllm_prism.batch.tables import common_schema, tables
from vllm_prism.inputs.source import Source

TABLES_PER_PART = 64
_PART_PATTERN = "part-[0-9][0-9][0-9][0-9][0-9][0-9].parquet"

_OTHER_FORMATS = {
    *(".csv", ".tsv", ".txt", ".md", ".html", ".xml", ".json", ".ndjson", ".yaml", ".yml"),
    *(".xlsx", ".xls", ".ods", ".arrow", ".feather", ".pkl", ".db", ".sqlite"),
    *(".gz", ".bz2", ".zst", ".xz", ".zip", ".tar"),
}

Results = Iterator[Samples]


def check_destination(output: Path, source: Path, overwrite: bool) -> None:
    """Refuse an output whose writing would lose something, or mislead."""
    if output.resolve().is_relative_to(source.resolve()) or source.resolve().is_relative_to(output.resolve()):
        raise ValueError(
            f"the output {output} and the input {source} must lie apart, neither inside the other"
        )
    if output.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(f"can't write {output.suffix}: name a .jsonl file, or a folder for Parquet parts")
    if not output.exists():
        return
    # `Path.is_mount` misses a bind mount of the same file system.
    if str(output.resolve()) in {mount.mountpoint for mount in psutil.disk_partitions(all=True)}:
        example = output / "results" if output.is_dir() else "a file in a mounted folder"
        raise ValueError(
            f"{output} is a mount point, which finished output can't replace, and its checkpoint would lie "
            f"outside the volume; name a path inside one, such as {example}"
        )
    if output.is_dir() == _is_json_lines(output):
        raise ValueError(f"{output} exists and is not a {'file' if output.is_dir() else 'folder'}")
    if output.is_dir() and not all(entry.match(_PART_PATTERN) for entry in output.iterdir()):
        raise ValueError(f"{output} holds files that this command did not write; name another folder")
    if not overwrite and (output.is_file() or any(output.iterdir())):
        raise FileExistsError(f"{output} exists; pass --overwrite to replace it")


def writer_for(output: Path, source: Source, has_samples: bool) -> "JsonLinesWriter | ParquetWriter":
    return (JsonLinesWriter if _is_json_lines(output) else ParquetWriter)(source, has_samples)


def flush_to_disk(path: Path) -> None:
    """Call before a rename, or a power cut can leave the new name on an empty file."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


class JsonLinesWriter:
    def __init__(self, source: Source, has_samples: bool) -> None:
        self._source, self._has_samples = source, has_samples

    def write(self, path: Path, results: Results) -> None:
        # A lone surrogate can only be inside a string, where its backslash form is JSON's own.
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for row, samples in zip(self._source.rows(), results, strict=True):
                # Spliced, so that numbers keep their spelling and all their digits.
                opening = f"{(row.json_text or _dumps(row.values))[:-1]}, " if row.values else "{"
                for index, result in enumerate(samples):
                    added = result | {"prism": result["prism"] and json.loads(result["prism"])}
                    if self._has_samples:
                        added[SAMPLE_INDEX.name] = index
                    file.write(f"{opening}{_dumps(added)[1:]}\n")
        flush_to_disk(path)


class ParquetWriter:
    """Settles the schema when it is made, so that a clash shows before any compute is spent."""

    def __init__(self, source: Source, has_samples: bool) -> None:
        self._source, self._added = source, added_schema(has_samples)
        self._input_schema = common_schema(source)

    def write(self, path: Path, results: Results) -> None:
        path.mkdir()
        schema = pa.schema([*self._input_schema, *self._added])
        numbered = enumerate(tables(self._source, self._input_schema))
        for number, group in itertools.groupby(numbered, lambda item: item[0] // TABLES_PER_PART):
            part = path / f"part-{number:06d}.parquet"
            with pq.ParquetWriter(part, schema) as writer:
                for _, table in group:
                    writer.write_table(
                        joined(table, list(itertools.islice(results, len(table))), self._added)
                    )
            flush_to_disk(part)


def _is_json_lines(output: Path) -> bool:
    return output.suffix.lower() == ".jsonl"


def _dumps(values: dict[str, Any]) -> str:
    return json.dumps(
        values, ensure_ascii=False, default=lambda value: msgspec.to_builtins(value, enc_hook=str)
    )
