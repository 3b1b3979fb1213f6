"""Training rows: partly masked replies to fill in, and right or wrong replies to judge."""

import random
from string import Formatter

import torch

from vllm_prism.decoding.vocabulary import Vocabulary
from vllm_prism.demo.pairs import LARGEST_NUMBER, REPLY, Problem
from vllm_prism.demo.train.batches import GenerationBatch, VerificationBatch, verifier_row

BLOCK_LENGTH = 16
MAX_TOKENS = 3 * BLOCK_LENGTH
_LATER_BLOCK_WEIGHT = 0.2


class Batcher:
    """Turns problems into rows. Every number is one token, so replies share a layout and need no padding."""

    def __init__(self, vocabulary: Vocabulary, rng: random.Random) -> None:
        self._vocabulary = vocabulary
        self._rng = rng
        # Each slot for a number in the reply: the text before it, its field and its token's position.
        self._literals: list[str] = []
        self._fields: list[str] = []
        self._positions: list[int] = []
        self._ending = ""
        for literal, field, _, _ in Formatter().parse(REPLY):
            self._ending += literal
            if field:
                self._literals.append(self._ending)
                self._fields.append(field)
                self._positions.append(len(vocabulary.encode("0".join(self._literals) + "0")) - 1)
                self._ending = ""

    def generation(self, problems: list[Problem], canvas_length: int) -> GenerationBatch:
        vocabulary = self._vocabulary
        end_of_turn, end_of_text = vocabulary.end_ids
        prompts = torch.tensor([vocabulary.chat_prompt(problem.question) for problem in problems])
        replies = [[*vocabulary.encode(problem.reply), end_of_turn] for problem in problems]
        targets = torch.tensor([reply + [end_of_text] * (canvas_length - len(reply)) for reply in replies])
        weights = torch.tensor([self._mask_weights(canvas_length) for _ in problems])
        canvas = targets.masked_fill(weights > 0, vocabulary.mask_id)
        return GenerationBatch(torch.cat([prompts, canvas], dim=1), targets, weights)

    def verification(self, attempts: list[tuple[Problem, list[int]]]) -> VerificationBatch:
        """Rows that judge each problem's stated numbers, one for each slot of the reply.

        A reply has four checks: each of its pair is listed, their sum is the target, the box is their gap.
        """
        vocabulary = self._vocabulary
        rows, verdicts, failed, numbers = [], [], [], []
        for problem, stated in attempts:
            answer = "".join(f"{text}{number}" for text, number in zip(self._literals, stated, strict=True))
            tokens, verdict_position = verifier_row(vocabulary, problem.question, answer + self._ending)
            first, second, boxed = stated[0], stated[1], stated[-1]
            failures = [
                first not in problem.numbers,
                second not in problem.numbers or second == first,
                first + second != problem.target,
                boxed != abs(second - first),
            ]
            rows.append(tokens)
            verdicts.append(vocabulary.no_ids[0] if any(failures) else vocabulary.yes_ids[0])
            failed.append(failures)
            numbers.append([first, second, first + second, abs(second - first)])

        reply_start = rows[0].index(vocabulary.encode(REPLY)[0])
        return VerificationBatch(
            tokens=torch.tensor(rows),
            verdict_position=verdict_position,
            verdicts=torch.tensor(verdicts),
            check_positions=[reply_start + self._positions[slot] for slot in (0, 1, 2, -1)],
            check_failed=torch.tensor(failed),
            check_numbers=torch.tensor(numbers),
        )

    def stated_numbers(self, reply: list[int]) -> list[int] | None:
        """The numbers in the slots of a reply that the model wrote, or None if they can't be judged."""
        words = [self._vocabulary.decode([reply[position]]).strip() for position in self._positions]
        if not all(word.isdecimal() for word in words):
            return None
        stated = [int(word) for word in words]
        return stated if max(stated[:2]) <= LARGEST_NUMBER else None

    def unrelated_numbers(self, problem: Problem) -> list[int]:
        """Numbers that don't follow from each other, so that no check can be passed by copying."""
        rng = self._rng
        first, second = sorted(
            rng.choice(problem.numbers) if rng.random() < 0.5 else rng.randint(1, LARGEST_NUMBER)
            for _ in range(2)
        )
        gap = second - first if rng.random() < 0.3 else rng.randrange(LARGEST_NUMBER)
        return self._fill(first, second, problem.target, gap)

    def plausible_numbers(self, problem: Problem) -> list[int]:
        """The right numbers about half of the time, otherwise a mistake that fails just one check."""
        rng = self._rng
        first, second, gap_error = problem.low, problem.high, 0
        kind = rng.choices(["right", "unlisted", "near miss", "wrong gap"], [5, 3, 1.2, 0.8])[0]
        others = [number for number in problem.numbers if number not in (first, second)]
        if kind == "unlisted":
            completable = [number for number in others if 1 <= problem.target - number <= LARGEST_NUMBER]
            if completable:
                first = rng.choice(completable)
                second = problem.target - first
        elif kind == "near miss":
            first = rng.choice(others)
            partners = [number for number in problem.numbers if number != first]
            second = min(partners, key=lambda number: abs(first + number - problem.target))
        elif kind == "wrong gap":
            gap_error = rng.choice([-4, -3, -2, -1, 1, 2, 3, 4])
        first, second = sorted((first, second))
        stated = self._fill(first, second, problem.target, abs(second - first + gap_error))
        if rng.random() < 0.2:
            # A hypothesis is completed in one forward, so its working may stray from a right pair and box.
            stated[rng.randrange(3, len(stated) - 1)] = rng.randint(1, LARGEST_NUMBER)
        return stated

    def _fill(self, low: int, high: int, total: int, gap: int) -> list[int]:
        values = {"low": low, "high": high, "total": total, "gap": gap}
        return [values[field] for field in self._fields]

    def _mask_weights(self, canvas_length: int) -> list[float]:
        """A state that decoding passes through, as each position's weight in the loss: zero if unmasked."""
        rng = self._rng
        mask_rate = rng.choice([0.0, 1.0, rng.random(), rng.random()])
        if rng.random() < 0.05:
            # Remasking can open any position, whichever block is being filled.
            mask_rate = rng.random()
            return [float(rng.random() < mask_rate) for _ in range(canvas_length)]

        block = rng.choices(range(3), [7, 2, 1])[0]
        if block > 0:
            mask_rate = rng.choice([1.0, rng.random()])
        weights = [0.0] * (block * BLOCK_LENGTH)
        weights += [float(rng.random() < mask_rate) for _ in range(BLOCK_LENGTH)]
        weights += [_LATER_BLOCK_WEIGHT] * (canvas_length - len(weights))
        if block == 0:
            # The guess is the hard part, so most rows hide both of its numbers.
            low, high = self._positions[:2]
            weights[low], weights[high] = rng.choices([(1.0, 1.0), (1.0, 0.0), (0.0, 1.0)], [6, 1, 1])[0]
        return weights
