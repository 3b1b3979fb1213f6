"""Which answers are equal."""

from collections import Counter
from collections.abc import Hashable, Sequence
from fractions import Fraction

from vllm_prism.answers import symbolic
from vllm_prism.answers.answer import Answer

_Value = tuple[str, Hashable]
Key = tuple[_Value, str, str]


def same_answer(first: Answer | None, second: Answer | None) -> bool | None:
    """None if that could not be worked out. A missing answer equals nothing."""
    if not first or not second:
        return False
    keys, miss = answer_keys([first, second])
    return None if miss else keys[0] == keys[1]


def answer_keys(answers: Sequence[Answer]) -> tuple[list[Key], str | None]:
    """A key for each answer, the same for answers that are equal; and why that may not hold, if so."""
    values: list[_Value] = [(answer.kind, answer.value) for answer in answers]
    miss = None
    if needs_algebra(answers):
        merged, miss = _merge_expressions([value for value, _ in Counter(values).most_common()])
        values = [merged.get(value, value) for value in values]
    units = _filled(values, [answer.unit for answer in answers])
    qualifiers = _filled(values, [answer.qualifier for answer in answers])
    return list(zip(values, units, qualifiers, strict=True)), miss


def needs_algebra(answers: Sequence[Answer]) -> bool:
    values = {(answer.kind, answer.value) for answer in answers if answer.kind in ("number", "expression")}
    return len(values) > 1 and any(kind == "expression" for kind, _ in values)


def _filled(values: list[_Value], units: list[str]) -> list[str]:
    """A value with no unit takes the commonest that it has elsewhere, so that it never bridges two."""
    counts = Counter(pair for pair in zip(values, units, strict=True) if pair[1])
    commonest = dict(sorted(counts, key=lambda pair: (counts[pair], pair[1])))
    return [unit or commonest.get(value, "") for value, unit in zip(values, units, strict=True)]


def _merge_expressions(values: list[_Value]) -> tuple[dict[_Value, _Value], str | None]:
    numbers = {_latex(value): (kind, value) for kind, value in values if isinstance(value, Fraction)}
    expressions = {str(value): (kind, value) for kind, value in values if kind == "expression"}
    known = numbers | expressions
    matches = symbolic.match(expressions, numbers)
    return {known[own]: known[other] for own, other in matches.equal.items()}, matches.miss


def _latex(value: Fraction) -> str:
    return str(value) if value.denominator == 1 else rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
