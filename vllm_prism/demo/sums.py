"""The sums toy's task: add up what nine people have. Each order of adding makes other mistakes."""

import random
from collections.abc import Sequence

from vllm_prism.demo.drawing import distinct_problems, is_held_out

NAMES = ("Ann", "Bob", "Cal", "Dan", "Eve", "Fay", "Gus", "Hal", "Ivy")
# A vote gains only where sums grow rare in training: below, most orders succeed, and above, nearly none.
ASKED_NUMBERS = range(1, 100)
ASKED_TOTALS = range(400, 450)


def problems(count: int, seed: int) -> list[dict[str, str]]:
    """Distinct problems that training never sees, each a `question` and its `answer`.

    Args:
        count: How many. A larger count extends the list that a smaller one gives.
        seed: The same seed gives the same problems.
    """
    return distinct_problems(count, seed, _draw_asked)


def question(numbers: Sequence[int]) -> str:
    holdings = (f"{name} {number}" for name, number in zip(NAMES, numbers, strict=True))
    return f"Add up {' '.join(holdings)}."


def _draw_asked(rng: random.Random) -> tuple[str, int]:
    while True:
        numbers = rng.sample(ASKED_NUMBERS, len(NAMES))
        if sum(numbers) in ASKED_TOTALS and is_held_out(numbers):
            return question(numbers), sum(numbers)
