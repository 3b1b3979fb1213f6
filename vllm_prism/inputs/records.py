"""What the reader of each format shares: a row as it was stored, and a file's text."""

import io
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow as pa

MAX_ROW_CHARACTERS = 1 << 24
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}

# Which of these columns could hold the prompt.
PromptFinder = Callable[[Collection[str]], list[str]]


class Record(NamedTuple):
    """One row of input.

    Attributes:
        place: Its file and line, for messages.
        problem: Why it could not be read, if so.
        json_text: The object as a JSON file spelt it, on one line.
    """

    values: dict[str, Any]
    place: str
    problem: str | None = None
    json_text: str | None = None


class TextFile(NamedTuple):
    """It may be compressed. `name` is how messages call it."""

    path: Path
    name: str
    encoding: str

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        stream = pa.input_stream(self.path, COMPRESSIONS.get(self.path.suffix.lower()))
        try:
            with io.TextIOWrapper(stream, self.encoding, newline="") as text:
                yield text
        except (UnicodeError, LookupError) as error:
            raise self._misread(str(error)) from None
        except OSError as error:
            raise ValueError(f"{self.path} can't be read: {error}") from None

    def lines(self) -> Iterator[str]:
        with self.open() as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise ValueError(f"{self.place(number)} has over {MAX_ROW_CHARACTERS:,} characters")
                if number == 1 and "\0" in line:
                    raise self._misread("it has null characters")
                yield line

    def place(self, line: int) -> str:
        return f"{self.name} line {line}"

    def _misread(self, cause: str) -> ValueError:
        return ValueError(
            f"{self.path} can't be read as {self.encoding} ({cause}). Name its encoding: --encoding utf-16 "
            "for PowerShell's files and Excel's Unicode text, or --encoding cp1252 for Excel's plain CSV"
        )


def check_unique(columns: Iterable[str], file: Path) -> None:
    for name, count in Counter(columns).items():
        if count > 1:
            raise ValueError(f"{file} has {count} columns named {name!r}; rename all but one")
