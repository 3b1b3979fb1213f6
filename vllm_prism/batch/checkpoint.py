"""The folder that lets a stopped run go on. docs/batch.md gives its format."""

import fcntl
import itertools
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vllm_prism.batch.columns import SAMPLE_INDEX, Samples, added_schema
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
        self.began_in_format_1 = False
        # What is wrong with a manifest is told when the folder is held.
        with suppress(OSError, ValueError, LookupError, TypeError):
            manifest = json.loads(self._manifest.read_text())
            self.began_in_format_1 = bool(self.finished()) and (
                manifest["format_version"] == 1 or manifest["began_in_format_1"]
            )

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

    def save(self, results: pa.Table) -> int:
        """Keep the result columns of a table whose `row` column numbers its rows. Returns how many rows."""
        numbers = results["row"].to_pylist()
        gaps = [index for index, pair in enumerate(itertools.pairwise(numbers), 1) if pair[1] - pair[0] > 1]
        for start, stop in itertools.pairwise([0, *gaps, len(numbers)]):
            draft = self.scratch / "results.parquet"
            pq.write_table(results[start:stop].select(added_schema(has_samples=True).names), draft)
            flush_to_disk(draft)
            draft.replace(self._file(range(numbers[start], numbers[stop - 1] + 1)))
        return len(set(numbers))

    def results(self, num_rows: int) -> Iterator[Samples]:
        """The results of every row, in order."""
        finished = self.finished()
        if [rows.start for rows in finished] + [num_rows] != [0] + [rows.stop for rows in finished]:
            raise ValueError(f"{self._results} does not hold each of the {num_rows} rows once")
        return (samples for _, samples in self.saved())

    def saved(self) -> Iterator[tuple[int, Samples]]:
        """The number and results of each row that has been answered so far, in order."""
        for rows in self.finished():
            by_row: list[Samples] = []
            try:
                for result in pq.ParquetFile(self._file(rows)).read().to_pylist():
                    if not result.pop(SAMPLE_INDEX.name, 0):
                        by_row.append([])
                    by_row[-1].append(result)
            except (pa.ArrowException, OSError) as error:
                raise ValueError(
                    f"{self._file(rows)} is damaged ({error}); delete it and run again"
                ) from None
            yield from zip(rows, by_row, strict=True)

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
        manifest = {
            "format_version": FORMAT_VERSION,
            "began_in_format_1": self.began_in_format_1,
            "run": identities[str(FORMAT_VERSION)],
        }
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
