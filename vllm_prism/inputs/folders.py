"""Which files of a folder hold its rows. A downloaded dataset also has a card, metadata and splits."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from vllm_prism.inputs.json_files import json_records
from vllm_prism.inputs.records import COMPRESSIONS, PromptFinder, TextFile

FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "JSON"),
    **dict.fromkeys([".csv", ".tsv"], "CSV"),
    ".txt": "text",
    ".parquet": "Parquet",
    ".arrow": "Arrow",
}
COLUMNAR = ("Parquet", "Arrow")
_SPLITS = {"train", "test", "validation", "valid", "val", "dev"}


def format_of(file: Path) -> str | None:
    if file.suffix.lower() not in COMPRESSIONS:
        return FORMATS.get(file.suffix.lower())
    inner = FORMATS.get(file.with_suffix("").suffix.lower())
    return None if inner in COLUMNAR else inner


def visible_files(folder: Path) -> Iterator[Path]:
    for file in folder.rglob("*"):
        is_hidden = any(part.startswith((".", "_")) for part in file.relative_to(folder).parts)
        if not is_hidden and (file.is_symlink() or not file.is_dir()):
            yield file


def data_files(files: list[Path], find_prompt: PromptFinder, encoding: str) -> list[Path]:
    """Those of a known format, less the notes and metadata that lie beside other data."""
    known = [file for file in files if format_of(file) and file.is_file()]
    known = [file for file in known if format_of(file) != "text"] or known
    return [file for file in known if not _is_metadata(file, find_prompt, encoding)] or known


def _is_metadata(file: Path, find_prompt: PromptFinder, encoding: str) -> bool:
    if file.suffix.lower() != ".json":
        return False
    head = list(itertools.islice(json_records(TextFile(file, file.name, encoding), find_prompt), 2))
    return len(head) == 1 and not head[0].problem and not find_prompt(head[0].values)


def splits_of(file: Path) -> set[str]:
    """The usual splits that a relative path names, as data/test-00000-of-00001.parquet does."""
    return {split for split in _SPLITS if is_in_split(file, split)}


def is_in_split(file: Path, split: str) -> bool:
    return bool(re.search(rf"(?<![^\W_]){re.escape(split)}(?![^\W\d_])", str(file), re.IGNORECASE))
