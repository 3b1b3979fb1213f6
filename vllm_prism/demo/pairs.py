"""The pairs toy's task: find the one pair in a list that adds up to a target, and box its gap."""

import random
from collections import Counter
from dataclasses import dataclass
from itertools import combinations

from vllm_prism.demo.drawing import check_integers, distinct_problems, is_held_out

LARGEST_NUMBER = 40
LIST_LENGTH = 12
LIST_LENGTHS = range(6, 17)

REPLY = (
    "The pair is {low} and {high}, as they add up to {total}. Check: {low} + {high} = {total}."
    " The gap is {high} - {low} = {gap}. So the answer is \\boxed{{{gap}}}"
)


@dataclass(frozen=True)
class Problem:
    """Sorted, distinct `numbers`, of which only `low` and `high` add up to the target."""

    numbers: tuple[int, ...]
    low: int
    high: int

    @property
    def target(self) -> int:
        return self.low + self.high

    @property
    def gap(self) -> int:
        return self.high - self.low

    @property
    def question(self) -> str:
        return f"Which two of {' '.join(map(str, self.numbers))} make {self.target}? Give their gap."

    @property
    def reply(self) -> str:
        return REPLY.format(low=self.low, high=self.high, total=self.target, gap=self.gap)


def problems(count: int, seed: int, *, list_length: int = LIST_LENGTH) -> list[dict[str, str]]:
    """Distinct problems that training never sees, each a `question` and its `answer`.

    Args:
        count: How many. A larger count extends the list that a smaller one gives.
        seed: The same seed gives the same problems.
        list_length: How many numbers a question lists. A model knows only the length it was trained on.
    """
    check_integers(list_length=list_length)
    if list_length not in LIST_LENGTHS:
        raise ValueError(
            f"list_length must be from {LIST_LENGTHS[0]} to {LIST_LENGTHS[-1]}, got {list_length}"
        )

    def draw(rng: random.Random) -> tuple[str, int]:
        problem = draw_problem(rng, list_length, held_out=True)
        return problem.question, problem.gap

    return distinct_problems(count, seed, draw)


def draw_problem(rng: random.Random, list_length: int, *, held_out: bool) -> Problem:
    """A problem from one side of the split, preferring targets that many pairs miss by one."""
    while True:
        numbers = tuple(sorted(rng.sample(range(1, LARGEST_NUMBER + 1), list_length)))
        if is_held_out(numbers) != held_out:
            continue
        pairs = list(combinations(numbers, 2))
        num_pairs = Counter(map(sum, pairs))
        # The two smallest numbers always qualify, so this is never empty.
        unique = [pair for pair in pairs if num_pairs[sum(pair)] == 1]
        near_misses = [num_pairs[sum(pair) - 1] + num_pairs[sum(pair) + 1] for pair in unique]
        low, high = rng.choices(unique, [(1 + misses) ** 3 for misses in near_misses])[0]
        return Problem(numbers, low, high)
