"""A user's `answer_pattern`, bounded in size and in time."""

import math
import re
import time

import regex

MAX_PATTERN_LENGTH = 1000
# Compiling writes out the least count of each repeat, and nested repeats multiply.
MAX_REPEATS = 50_000
SECONDS_PER_VOTE = 0.25


def compile_pattern(pattern: str) -> regex.Pattern[str]:
    """Raises ValueError for a pattern that is malformed or too large."""
    if not 0 < len(pattern) <= MAX_PATTERN_LENGTH:
        raise ValueError(f"it must have 1 to {MAX_PATTERN_LENGTH} characters")
    if re.search(r"\(\?[A-Za-z\d]*x", pattern):
        raise ValueError("the verbose flag is not supported")
    if math.prod(max(1, int(count)) for count in re.findall(r"\{(\d+)", pattern)) > MAX_REPEATS:
        raise ValueError(f"the least counts of its repeats multiply to more than {MAX_REPEATS}")
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"it is not a regular expression: {error}") from None


class AnswerPattern:
    """Matches the candidates of one vote, within one budget."""

    def __init__(self, pattern: str) -> None:
        try:
            self._pattern = compile_pattern(pattern)
        except ValueError as error:
            raise ValueError(f"answer_pattern: {error}") from None
        self._seconds_left = SECONDS_PER_VOTE

    @property
    def has_timed_out(self) -> bool:
        return self._seconds_left <= 0

    def find(self, text: str, is_cut_off: bool) -> str | None:
        """The last match, or its first group. One that runs into a cut may be incomplete."""
        if self.has_timed_out:
            return None
        start = time.thread_time()
        try:
            matches = list(self._pattern.finditer(text, timeout=self._seconds_left, concurrent=True))
        except (TimeoutError, MemoryError):
            self._seconds_left = 0
            return None
        self._seconds_left -= time.thread_time() - start
        group = min(1, self._pattern.groups)
        found = (
            match[group] for match in reversed(matches) if not (is_cut_off and match.end(group) == len(text))
        )
        return next((part for part in found if part and part.strip()), None)
