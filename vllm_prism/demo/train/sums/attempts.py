"""Ways through a list: right ones to imitate, and ones with slips for the verifier to find."""

import random
from dataclasses import dataclass
from itertools import accumulate

from vllm_prism.demo.drawing import is_held_out
from vllm_prism.demo.sums import NAMES

LARGEST_SUM = 599
_LARGEST_NUMBER = 99
_PEOPLE = range(len(NAMES))


@dataclass(frozen=True)
class Attempt:
    """What a reply states, turn by turn.

    Attributes:
        listed: Each person's number in the question.
        people: Whose turn it is, as an index into `NAMES`.
        terms: The number that is added for them.
        sums: The running sum after each turn but the first.
    """

    listed: list[int]
    people: list[int]
    terms: list[int]
    sums: list[int]
    boxed: int

    @property
    def is_right(self) -> bool:
        return self.boxed == sum(self.listed)

    def checks(self) -> tuple[list[bool], list[int]]:
        """For each name, term and sum, and the box: whether it is at fault, and the number that is due."""
        owned = [self.listed[person] for person in self.people]
        before = [self.terms[0], *self.sums[:-1]]
        added = [so_far + term for so_far, term in zip(before, self.terms[1:], strict=True)]
        stated, due = [*self.terms, *self.sums, self.boxed], [*owned, *added, self.sums[-1]]
        repeated = [person in self.people[:turn] for turn, person in enumerate(self.people)]
        wrong = [number != expected for number, expected in zip(stated, due, strict=True)]
        return repeated + wrong, [_writable(number) for number in owned + due]


def right_attempt(rng: random.Random, order_bias: float = 1) -> Attempt:
    """Each name is `order_bias` times as likely to come next as the one listed before it."""
    listed = _training_list(rng)
    people = sorted(_PEOPLE, key=lambda person: rng.expovariate(order_bias**person))
    terms = [listed[person] for person in people]
    return Attempt(listed, people, terms, list(accumulate(terms))[1:], sum(terms))


def attempt_with_slips(rng: random.Random, num_slips: int, order_bias: float = 1) -> Attempt:
    """Each slip carries through to the box, as the model's own do. Slips may cancel out."""
    right = right_attempt(rng, order_bias)
    listed, people, terms = right.listed, list(right.people), list(right.terms)
    sum_errors, box_error = [0] * len(people), 0
    for kind in rng.choices(["sum", "term", "person", "box"], [9, 6, 4, 1], k=num_slips):
        turn = rng.randrange(1, len(people))
        if kind == "sum":
            sum_errors[turn] = _error(rng)
        elif kind == "term":
            terms[rng.randrange(len(terms))] = rng.choice([rng.choice(listed), rng.randint(1, max(listed))])
        elif kind == "person":
            people[turn] = rng.choice(people[:turn])
            terms[turn] = listed[people[turn]]
        else:
            box_error = _error(rng)
    increases = [term + error for term, error in zip(terms, sum_errors, strict=True)]
    sums = [_writable(so_far) for so_far in accumulate(increases)][1:]
    return Attempt(listed, people, terms, sums, _writable(sums[-1] + box_error))


def _training_list(rng: random.Random) -> list[int]:
    """Distinct numbers, so that each tells its owner. Most are small, since those are learnt first."""
    while True:
        limit = 12 + int((_LARGEST_NUMBER - 11) * rng.random() ** 2)
        listed = rng.sample(range(1, limit + 1), len(NAMES))
        if sum(listed) <= LARGEST_SUM and not is_held_out(listed):
            return listed


def _error(rng: random.Random) -> int:
    return rng.choice([-1, 1]) * rng.randint(1, rng.choice([2, 12, 40]))


def _writable(number: int) -> int:
    return min(max(number, 0), LARGEST_SUM)
