"""The output directory: what was asked and every answer so far. docs/evaluation.md gives the format."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vllm_prism.evaluate.methods import Method
from vllm_prism.evaluate.problem import Problem
from vllm_prism.fingerprint import FREE_ARGUMENTS, changes, engine_fingerprint, file_digest

FORMAT = 2
_FORMATS = (1, FORMAT)
# The demo model of 0.1.0 also stated search settings, which saved reports repeat. It is otherwise today's.
_SAME_CHECKPOINT = {"checkpoint 47fae2cd6b1878b8": "checkpoint c5d3e6b2c2081c40"}


class Log:
    """A JSON Lines file that only grows.

    Attributes:
        header: Its first line, which says what the others are valid for. An existing file keeps its own.
    """

    def __init__(self, path: Path, header: Mapping[str, Any]) -> None:
        self._path = path
        self.header = next(self._entries(), json.loads(json.dumps({"format": FORMAT, **header})))
        if self.header.get("format") not in _FORMATS:
            raise ValueError(
                f"{path} has format {self.header.get('format')}, and this version reads {FORMAT}"
            )
        self._is_ready = False

    def check(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        if changed := changes(saved, json.loads(json.dumps(now))):
            raise ValueError(
                f"{self._path} is from another run: {changed}. Use another --out, so that runs don't mix"
            )

    def read(self) -> list[dict[str, Any]]:
        return list(self._entries())[1:]

    def append(self, *entries: Mapping[str, Any]) -> None:
        if not self._is_ready:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("a+b") as file:
                file.seek(0)
                if not file.truncate(file.read().rfind(b"\n") + 1):
                    entries = (self.header, *entries)
            self._is_ready = True
        with self._path.open("a", encoding="ascii") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)

    def _entries(self) -> Iterator[dict[str, Any]]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                # Only a write that was interrupted leaves a line without its end.
                if not line.endswith(b"\n"):
                    return
                try:
                    yield dict(json.loads(line))
                except (ValueError, TypeError):
                    raise ValueError(f"{self._path}, line {number} is damaged; delete that line") from None


class Store:
    """One model's answers to one list of problems, by any number of methods.

    A later run may add methods, or ask a longer or shorter start of the same list.
    """

    def __init__(
        self,
        directory: Path,
        task: str,
        model: str,
        engine_arguments: Mapping[str, Any],
        problems: Sequence[Problem],
    ) -> None:
        self._directory = directory
        self.engine_fingerprint = engine_fingerprint(model, engine_arguments)
        setup = {"task": task, **self.engine_fingerprint}
        self._problems = Log(directory / "problems.jsonl", setup)
        header = dict(self._problems.header)
        if header.pop("format") == 1:
            header = _format_1_setup(header.get("task"), header.get("model"), header.get("engine", {}))
            setup = _format_1_setup(task, _format_1_name(model), engine_arguments)
        self._problems.check(header, setup)
        saved = self._problems.read()
        for name in ("answers", "grades.jsonl", "results.json", "results.md"):
            if not saved and (directory / name).exists():
                raise ValueError(f"{directory} has {name} but no problems.jsonl. Use another --out")
        for number, (before, now) in enumerate(zip(saved, problems, strict=False), 1):
            if before != json.loads(json.dumps(now.saved())):
                raise ValueError(
                    f"{directory} holds answers to other data or prompts: problem {number} differs. "
                    "Use another --out"
                )
        self._unsaved = problems[len(saved) :]
        self.grades = Log(directory / "grades.jsonl", {})

    def answers(self, method: Method) -> Log:
        stem = re.sub(r"[^a-z0-9=.-]+", "_", method.name)[:80]
        if stem != method.name:
            stem += "-" + hashlib.sha256(ascii(method.name).encode()).hexdigest()[:8]
        header = {"method": method.name, "stated": method.settings}
        log = Log(self._directory / "answers" / f"{stem}.jsonl", header)
        log.check(log.header.get("stated", {}), method.settings)
        return log

    def save_problems(self) -> None:
        """Bind the directory to this setup. Left until an answer comes, so that a false start doesn't."""
        if self._unsaved:
            self._problems.append(*map(Problem.saved, self._unsaved))
            self._unsaved = []


def began_in_format_1(directory: Path) -> bool:
    return Log(directory / "problems.jsonl", {}).header["format"] == 1


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another run is writing to {directory}") from None
    with lock:
        yield


def _format_1_setup(task: Any, model: Any, engine_arguments: Mapping[str, Any]) -> dict[str, Any]:
    engine = {f"engine {name}": engine_arguments[name] for name in engine_arguments.keys() - FREE_ARGUMENTS}
    return {"task": task, "model": _SAME_CHECKPOINT.get(model, model), **engine}


def _format_1_name(model: str) -> str:
    if not Path(model).is_dir():
        return model
    suffixes = (".json", ".jinja", ".safetensors", ".bin")
    files = [file for file in sorted(Path(model).iterdir()) if file.suffix in suffixes]
    return f"checkpoint {hashlib.sha256(b''.join(map(file_digest, files))).hexdigest()[:16]}"
