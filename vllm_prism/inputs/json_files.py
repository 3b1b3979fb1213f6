"""Rows of JSON Lines, and of a JSON document, which is streamed too."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from vllm_prism.inputs.fields import is_field
from vllm_prism.inputs.records import MAX_ROW_CHARACTERS, PromptFinder, Record, TextFile

MAX_JSON_DEPTH = 64
_CHUNK_CHARACTERS = 1 << 16
# An array, or an object that goes on in the next line.
_DOCUMENT = re.compile(r'\s*+(?:\[\s*+[{"\]]|\{[ \t]*+[\r\n])')
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


def json_records(file: TextFile, find_prompt: PromptFinder) -> Iterator[Record]:
    records = _stored_records(file)
    head = list(itertools.islice(records, 2))
    if len(head) == 1 and not find_prompt(head[0].values):
        # As in {"version": 2, "data": [...]}.
        lists = [rows for rows in head[0].values.values() if _are_rows(rows, find_prompt)]
        if len(lists) == 1:
            for name in filter(is_field, head[0].values):
                raise ValueError(f"{file.name} has {name!r} beside its rows; put it in each, or use a flag")
            return (_record(row, f"{file.name} item {number}") for number, row in enumerate(lists[0], 1))
    return itertools.chain(head, records)


def _are_rows(value: Any, find_prompt: PromptFinder) -> bool:
    return isinstance(value, list) and any(isinstance(row, dict) and find_prompt(row) for row in value[:1])


def _stored_records(file: TextFile) -> Iterator[Record]:
    with file.open() as text:
        if _DOCUMENT.match(start := text.read(_CHUNK_CHARACTERS)):
            yield from _Document(file, text, start).records()
            return
    for number, line in enumerate(map(str.strip, file.lines()), 1):
        if not line:
            continue
        try:
            values = json.loads(line)
        except (ValueError, RecursionError) as error:
            yield _malformed(file.place(number), _cause(error), line)
        else:
            yield _record(values, file.place(number), line)


class _Document:
    """An array's items, or objects one after another. Unlike a line, one that is malformed hides the rest."""

    def __init__(self, file: TextFile, stream: TextIO, start: str) -> None:
        self._file, self._stream = file, stream
        self._buffer, self._position, self._line = start, 0, 1

    def records(self) -> Iterator[Record]:
        while self._peek():
            if not self._take("["):
                yield self._next_record()
                continue
            while not self._take("]"):
                yield self._next_record()
                if not self._take(",") and self._peek() != "]":
                    raise self._invalid("Expecting ',' or ']'", self._position)

    def _next_record(self) -> Record:
        self._peek()
        place = self._file.place(self._line)
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except (ValueError, RecursionError) as error:
                # It may only have been cut by the end of the buffer.
                if not self._read_more():
                    raise self._invalid(_cause(error), getattr(error, "pos", self._position)) from None
            else:
                if end < len(self._buffer) or not self._read_more():
                    break
        text = self._advance(end)
        if isinstance(value, str):
            return Record({"prompt": value}, place)
        return _record(value, place, " ".join(map(str.strip, re.split("[\r\n]", text))))

    def _peek(self) -> str:
        """The next character that is not a space; empty at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _take(self, character: str) -> bool:
        is_next = self._peek() == character
        self._position += is_next
        return is_next

    def _advance(self, position: int) -> str:
        passed, self._position = self._buffer[self._position : position], position
        self._line += passed.count("\n")
        return passed

    def _read_more(self) -> bool:
        num_unread = len(self._buffer) - self._position
        more = self._stream.read(min(max(num_unread, _CHUNK_CHARACTERS), MAX_ROW_CHARACTERS - num_unread))
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _invalid(self, cause: str, position: int) -> ValueError:
        if len(self._buffer) - self._position >= MAX_ROW_CHARACTERS:
            cause += f", or its row has over {MAX_ROW_CHARACTERS:,} characters"
        self._advance(position)
        return ValueError(f"{self._file.place(self._line)} is not valid JSON: {cause}")


def _record(values: Any, place: str, text: str | None = None) -> Record:
    if not isinstance(values, dict):
        return _malformed(place, f"it is a {type(values).__name__}", text or str(values))
    level: list[Any] = [values]
    for _ in range(MAX_JSON_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return Record(values, place, json_text=text)
    return _malformed(place, f"it is nested over {MAX_JSON_DEPTH} deep", text or "")


def _malformed(place: str, cause: str, text: str) -> Record:
    return Record({}, place, f"{place} is not a JSON object ({cause}): {text[:200]!r}")


def _cause(error: Exception) -> str:
    return error.msg if isinstance(error, json.JSONDecodeError) else str(error)
