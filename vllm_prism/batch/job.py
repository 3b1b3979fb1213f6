"""One run from a file to a file: stage the unfinished rows, save results as they come, then join the two."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vllm_prism.batch.checkpoint import Checkpoint
from vllm_prism.batch.prompts import BadRow
from vllm_prism.batch.readers import Record, Source
from vllm_prism.batch.tables import batched
from vllm_prism.batch.writers import check_destination, writer_for
from vllm_prism.fingerprint import engine_fingerprint, resumed

# Only these travel to a worker. Other columns never leave the driver, so nothing can change them.
_REQUEST_SCHEMA = pa.schema(
    {"row": pa.int64(), "prompt": pa.string(), "messages": pa.string(), "problem": pa.string()}
)


@dataclass(frozen=True)
class Recipe:
    """What turns a prompt into a result. `settings` are arguments of `PrismParams`."""

    model: str
    settings: dict[str, Any] = field(default_factory=dict)
    engine_arguments: dict[str, Any] = field(default_factory=dict)


class Job:
    """Everything about a run that needs no Ray. It must be `held` from `stage` to `publish`."""

    def __init__(self, source: Source, output: Path, recipe: Recipe, overwrite: bool = False) -> None:
        check_destination(output, source.path, overwrite)
        self.source, self.recipe = source, recipe
        self._output, self._overwrite = output.resolve(), overwrite
        self.checkpoint = Checkpoint(self._output.with_name(self._output.name + ".checkpoint"))
        self._digest = ""
        with self._same_input():
            self.num_rows = self._survey()
            self._writer = writer_for(output, source)
        self.engine_fingerprint = engine_fingerprint(recipe.model, recipe.engine_arguments)
        self.num_failed = 0
        self.first_error: str | None = None

    def held(self) -> AbstractContextManager[None]:
        """Lock the checkpoint, if it is new or this run's."""
        source, recipe = self.source, self.recipe
        asked = {
            "input": self._digest,
            "column": source.column.name,
            "raw": source.column.raw,
            "encoding": source.encoding,
            **recipe.settings,
        }
        in_format_1 = {"model": recipe.model, "model files": _format_1_stamp(Path(recipe.model))} | {
            f"engine {name}": value for name, value in recipe.engine_arguments.items()
        }
        return self.checkpoint.held({1: asked | in_format_1, 2: asked | self.engine_fingerprint})

    def settings(self) -> dict[str, Any]:
        """The arguments of `PrismParams` for the rows that are left."""
        return resumed(self.recipe.settings, self.checkpoint.reports())

    def num_finished(self) -> int:
        return sum(map(len, self.checkpoint.finished()))

    def stage(self, batch_size: int) -> list[Path]:
        """Write the prompts of unfinished rows into files of one batch each."""
        files = []
        with self._same_input():
            for requests in batched(self._unfinished(), batch_size):
                files.append(self.checkpoint.scratch / f"batch-{requests[0]['row']}.parquet")
                pq.write_table(pa.Table.from_pylist(requests, _REQUEST_SCHEMA), files[-1])
        return files

    def save(self, results: pa.Table) -> None:
        """Keep a staged batch that has come back with its results."""
        errors = pc.coalesce(results["problem"], results["error"])
        self.checkpoint.save(results.drop_columns("error").append_column("error", errors))

    def publish(self) -> None:
        """Write the output out of sight, then move it into place."""
        draft = self.checkpoint.scratch / "output"
        with self._same_input():
            self._writer.write(draft, self._counted_results())
        check_destination(self._output, self.source.path, self._overwrite)
        if self._output.is_dir():
            self._output.rename(self.checkpoint.scratch / "replaced")
        draft.replace(self._output)
        self.checkpoint.discard()

    def _survey(self) -> int:
        """Read all the input, so that a fault in its last line shows before an engine starts."""
        columns: dict[str, None] = {}
        num_rows, first_problem = 0, None
        for num_rows, row in enumerate(self.source.rows(), 1):
            columns.update(dict.fromkeys(row.values))
            first_problem = first_problem or row.problem
            self._request(num_rows - 1, row)
        if not num_rows:
            raise ValueError(f"{self.source.path} has no rows")
        if first_problem and not columns:
            raise ValueError(f"no row can be read as {self.source.format}: {first_problem}")
        self.source.column.check(columns)
        return num_rows

    def _unfinished(self) -> Iterator[dict[str, Any]]:
        finished = itertools.chain.from_iterable(self.checkpoint.finished())
        next_finished = next(finished, None)
        for number, row in enumerate(self.source.rows()):
            if number == next_finished:
                next_finished = next(finished, None)
            else:
                yield self._request(number, row)

    def _request(self, number: int, row: Record) -> dict[str, Any]:
        if row.problem:
            return {"row": number, "problem": row.problem}
        try:
            prompt = self.source.column.read(row.values)
        except BadRow as problem:
            return {"row": number, "problem": str(problem)}
        if isinstance(prompt, str):
            return {"row": number, "prompt": prompt}
        return {"row": number, "messages": json.dumps(prompt, default=str)}

    def _counted_results(self) -> Iterator[dict[str, Any]]:
        for number, result in enumerate(self.checkpoint.results(self.num_rows), 1):
            if result["error"] is not None:
                self.num_failed += 1
                self.first_error = self.first_error or f"row {number}: {result['error']}"
            yield result

    @contextmanager
    def _same_input(self) -> Iterator[None]:
        """Fail unless all that is read in here is the input whose digest the run has."""
        changed = ValueError(f"{self.source.path} changed during the run; restore it and run again")
        stamps, digest = self.source.stamps(), self.source.digest()
        self._digest = self._digest or digest
        if digest != self._digest:
            raise changed
        try:
            yield
        finally:
            if self.source.stamps() != stamps:
                raise changed


def _format_1_stamp(folder: Path) -> str | None:
    if not folder.is_dir():
        return None
    weights = sorted(file for pattern in ("*.safetensors", "*.bin") for file in folder.glob(pattern))
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in weights]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]
