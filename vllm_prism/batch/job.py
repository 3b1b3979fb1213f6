"""One run from a file to a file: stage the unfinished rows, save results as they come, then join the two."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vllm_prism.batch.checkpoint import Checkpoint
from vllm_prism.batch.columns import Samples, check_no_clash
from vllm_prism.batch.writers import check_destination, writer_for
from vllm_prism.config.resumption import Resumption
from vllm_prism.fingerprint import engine_fingerprint
from vllm_prism.inputs.conversations import BadRow
from vllm_prism.inputs.records import Record
from vllm_prism.inputs.request import RowRequest
from vllm_prism.inputs.source import Source

# Only these travel to a worker. Other columns never leave the driver, so nothing can change them.
_STAGED_SCHEMA = pa.schema({"row": pa.int64(), "request": pa.string(), "problem": pa.string()})


@dataclass(frozen=True)
class Recipe:
    """What turns a prompt into a result.

    Attributes:
        settings: Arguments of `PrismParams`.
        has_seed_per_row: A row's number is added to the seed, unless it has its own.
    """

    model: str
    settings: dict[str, Any] = field(default_factory=dict)
    engine_arguments: dict[str, Any] = field(default_factory=dict)
    has_seed_per_row: bool = False


class Job:
    """Everything about a run that needs no Ray. It must be `held` from `stage` to `publish`.

    Attributes:
        notices: What the user should know of how the input was read.
    """

    def __init__(self, source: Source, output: Path, recipe: Recipe, overwrite: bool = False) -> None:
        check_destination(output, source.path, overwrite)
        self.source, self.recipe = source, recipe
        self._output, self._overwrite = output.resolve(), overwrite
        self.checkpoint = Checkpoint(self._output.with_name(self._output.name + ".checkpoint"))
        if self.checkpoint.began_in_format_1:
            source.reader = replace(source.reader, is_prompt_only=True)
        self._digest = ""
        with self._same_input():
            self._survey()
            self._writer = writer_for(output, source, self._has_samples)
        self.engine_fingerprint = engine_fingerprint(recipe.model, recipe.engine_arguments)
        self.num_failed = 0
        self.first_error: str | None = None

    def held(self) -> AbstractContextManager[None]:
        """Lock the checkpoint, if it is new or this run's."""
        source, reader, recipe = self.source, self.source.reader, self.recipe
        asked = {
            "input": self._digest,
            "column": reader.column,
            "raw": reader.raw,
            "system": reader.system,
            "ignore-column": sorted(reader.ignored) or None,
            "encoding": source.encoding,
            "quoting": "none" if source.quoting == "none" else None,
            "seed-per-row": recipe.has_seed_per_row or None,
            **recipe.settings,
        }
        in_format_1 = {"model": recipe.model, "model files": _format_1_stamp(Path(recipe.model))} | {
            f"engine {name}": value for name, value in recipe.engine_arguments.items()
        }
        return self.checkpoint.held({1: asked | in_format_1, 2: asked | self.engine_fingerprint})

    def num_finished(self) -> int:
        return sum(map(len, self.checkpoint.finished()))

    def stage(self, batch_size: int) -> list[Path]:
        """Write the prompts of unfinished rows into files of one batch each."""
        files = []
        with self._same_input():
            for requests in itertools.batched(self._unfinished(), batch_size):
                files.append(self.checkpoint.scratch / f"batch-{requests[0]['row']}.parquet")
                pq.write_table(pa.Table.from_pylist(requests, _STAGED_SCHEMA), files[-1])
        return files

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

    def _survey(self) -> None:
        """Read all the input, so that a fault in its last line shows before an engine starts."""
        source = self.source
        columns: dict[str, None] = {}
        self.num_rows, self._has_samples = 0, self.recipe.settings.get("n", 1) != 1
        first_problem, num_bad, num_references = None, 0, 0
        for row in source.rows():
            self.num_rows += 1
            columns.update(dict.fromkeys(row.values))
            try:
                request = source.request(row)
            except BadRow as problem:
                first_problem, num_bad = first_problem or str(problem), num_bad + 1
            else:
                self._has_samples |= request.settings.get("n", 1) != 1
                num_references += request.reference is not None
        if not self.num_rows:
            raise ValueError(f"{source.path} has no rows")
        if columns:
            source.reader.check(columns)
            check_no_clash(columns, self._has_samples)
        if num_bad == self.num_rows:
            raise ValueError(f"no row of {source.path} can be answered: {first_problem}")

        self.notices = [*source.notices, *source.reader.notices(columns)]
        if len(splits := source.splits()) > 1:
            self.notices.append(f"Reading the splits {', '.join(splits)} as one. --split NAME reads one.")
        if num_references:
            self.notices.append(f"The assistant's last turn is left out of {num_references:,} prompt(s).")
        if num_bad:
            self.notices.append(f"{num_bad:,} row(s) can't be answered, such as {first_problem}")

    def _unfinished(self) -> Iterator[dict[str, Any]]:
        resumption = self._resumption()
        finished = itertools.chain.from_iterable(self.checkpoint.finished())
        next_finished = next(finished, None)
        for number, row in enumerate(self.source.rows()):
            if number == next_finished:
                next_finished = next(finished, None)
                continue
            try:
                request = self.source.request(row)
            except BadRow as problem:
                yield {"row": number, "problem": str(problem)}
                continue
            settings = resumption.settings(request.settings)
            if self.recipe.has_seed_per_row and "seed" not in request.settings:
                settings["seed"] = self.recipe.settings.get("seed", 0) + number
            staged = RowRequest(request.prompt, settings, request.template_options)
            yield {"row": number, "request": json.dumps(vars(staged), default=str)}

    def _resumption(self) -> Resumption:
        resumption = Resumption()
        for row, samples in self._finished_rows():
            if report := samples[0]["prism"]:
                # An earlier version may have answered a row that this one refuses.
                with suppress(BadRow):
                    resumption.add(self.source.request(row).settings, json.loads(report))
        return resumption

    def _finished_rows(self) -> Iterator[tuple[Record, Samples]]:
        """The input is read only as far as the last of them."""
        rows = enumerate(self.source.rows())
        for finished_number, samples in self.checkpoint.saved():
            for number, row in rows:
                if number == finished_number:
                    yield row, samples
                    break

    def _counted_results(self) -> Iterator[Samples]:
        for number, samples in enumerate(self.checkpoint.results(self.num_rows), 1):
            if errors := [result["error"] for result in samples if result["error"] is not None]:
                self.num_failed += 1
                self.first_error = self.first_error or f"row {number}: {errors[0]}"
            yield samples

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
