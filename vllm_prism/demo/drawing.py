"""What the toys' problems share: the split from training, and drawing distinct ones from a seed."""

import random
import zlib
from collections.abc import Callable, Iterable

# Well under the 480,000 held-out lists of the smallest task, so drawing distinct problems stays quick.
MAX_COUNT = 100_000
_HELD_OUT_ONE_IN = 8


def is_held_out(numbers: Iterable[int]) -> bool:
    """Whether a list is kept out of training, in every order and with every question about it."""
    return zlib.crc32(bytes(sorted(numbers))) % _HELD_OUT_ONE_IN == 0


def distinct_problems(
    count: int, seed: int, draw: Callable[[random.Random], tuple[str, int]]
) -> list[dict[str, str]]:
    """The first `count` different questions that `draw` gives, with their answers."""
    check_integers(count=count, seed=seed)
    if not 0 <= count <= MAX_COUNT:
        raise ValueError(f"count must be from 0 to {MAX_COUNT}, got {count}")

    # An integer seed would lose its sign.
    rng = random.Random(str(seed))
    answers: dict[str, int] = {}
    while len(answers) < count:
        question, answer = draw(rng)
        answers[question] = answer
    return [{"question": question, "answer": str(answer)} for question, answer in answers.items()]


def check_integers(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, int) or isinstance(value, bool):
            raise TypeError(f"{name} must be an integer, got {value!r}")
