"""The folder that lets a stopped run go on. docs/batch.md gives its format."""

import fcntl
import itertools
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vllm_prism.batch.prompts import RESULT_COLUMNS
from vllm_prism.batch.writers import flush_to_disk
from vllm_prism.fingerprint import FREE_ARGUMENTS, changes

FORMAT_VERSION = 2
_ENTRIES = {"lock", "manifest.json", "results", "scratch"}


class Checkpoint:
    """Results by row number. A file appears whole or not at all, and is named for the rows that it holds."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.scratch = folder / "scratch"
        self._results = folder / "results"
        self._manifest = folder / "manifest.json"

    @contextmanager
    def held(self, identities: Mapping[int, Mapping[str, Any]]) -> Iterator[None]:
        """Lock the folder for a run. Left with no results, it is removed.

        Args:
            identities: What the manifest of this run says, in each format.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        if not {entry.name for entry in self.folder.iterdir()} <= _ENTRIES:
            raise ValueError(f"{self.folder} is not a checkpoint that this version wrote; move it away")
        with (self.folder / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is using {self.folder}") from None
            self._adopt(json.loads(json.dumps(identities)))
            try:
                yield
            finally:
                shutil.rmtree(self.scratch if any(self._results.iterdir()) else self.folder)

    def finished(self) -> list[range]:
        """The rows that have results, in order."""
        return [range(*map(int, file.stem.split("-"))) for file in sorted(self._results.glob("*-*.parquet"))]

    def save(self, results: pa.Table) -> None:
        """Keep the result columns of a table whose `row` column numbers its rows."""
        numbers = results["row"].to_pylist()
        for _, run in itertools.groupby(range(len(numbers)), lambda index: numbers[index] - index):
            indices = list(run)
            draft = self.scratch / "results.parquet"
            pq.write_table(results.select(RESULT_COLUMNS).take(indices), draft)
            flush_to_disk(draft)
            draft.replace(self._file(range(numbers[indices[0]], numbers[indices[-1]] + 1)))

    def results(self, num_rows: int) -> Iterator[dict[str, Any]]:
        """The result of every row, in order."""
        finished = self.finished()
        if [rows.start for rows in finished] + [num_rows] != [0] + [rows.stop for rows in finished]:
            raise ValueError(f"{self._results} does not hold each of the {num_rows} rows once")
        return self._saved()

    def reports(self) -> Iterator[dict[str, Any]]:
        """Those of the rows that have been answered so far."""
        return (json.loads(result["prism"]) for result in self._saved() if result["prism"])

    def _saved(self) -> Iterator[dict[str, Any]]:
        for file in map(self._file, self.finished()):
            try:
                yield from pq.ParquetFile(file).read().to_pylist()
            except (pa.ArrowException, OSError) as error:
                raise ValueError(f"{file} is damaged ({error}); delete it and run again") from None

    def discard(self) -> None:
        self._results.rename(self.scratch / "discarded")
        self._results.mkdir()

    def _file(self, rows: range) -> Path:
        return self._results / f"{rows.start:012d}-{rows.stop:012d}.parquet"

    def _adopt(self, identities: dict[str, dict[str, Any]]) -> None:
        if self._results.is_dir() and any(self._results.iterdir()):
            self._check_same_run(identities)
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        draft = self.scratch / "manifest.json"
        manifest = {"format_version": FORMAT_VERSION, "run": identities[str(FORMAT_VERSION)]}
        draft.write_text(json.dumps(manifest, indent=2))
        flush_to_disk(draft)
        draft.replace(self._manifest)
        self._results.mkdir(exist_ok=True)

    def _check_same_run(self, identities: dict[str, dict[str, Any]]) -> None:
        advice = f"To start over, delete {self.folder}"
        try:
            manifest = json.loads(self._manifest.read_text())
            version = str(manifest["format_version"])
            earlier = dict(manifest["run"]) if version in identities else None
        except (ValueError, KeyError, TypeError, FileNotFoundError):
            raise ValueError(f"can't resume: {self._manifest} is damaged. {advice}") from None
        if earlier is None:
            raise ValueError(
                f"can't resume: the checkpoint has format {version}, not {FORMAT_VERSION}. {advice}"
            )
        free = {f"engine {name}": None for name in FREE_ARGUMENTS}
        if changed := changes(earlier | free, identities[version] | free):
            raise ValueError(f"can't resume with other input, model or settings: {changed}. {advice}")
