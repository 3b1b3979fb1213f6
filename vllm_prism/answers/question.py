"""What a question tells of its answer."""

import re
from fractions import Fraction
from functools import cached_property

from vllm_prism.answers.choices import find_options
from vllm_prism.answers.notation import normal_text
from vllm_prism.answers.numbers import find_quantities
from vllm_prism.answers.programs import open_code

# What is asked stands at one end of a long prompt.
_END_LENGTH = 2000
_WANTS_NUMBER = re.compile(
    r"\bhow (?:many|much|long|old|far|tall|fast|high)\b|\b(?:calculate|compute|evaluate)\b|\d ?[+*×÷] ?\d"
    r"|\b(?:what|find)\b[^.?\n]{0,30}\b(?:sum|total|value|number|percent|average|area|cost|probability)"
    r"|wie viel|combien|cuánt|quant[oi]|сколько|多少|几|いくつ|いくら"
)
_WANTS_YEAR = re.compile(r"\b(?:what|which) year\b|^when (?:did|was|were)\b", re.MULTILINE)


class Question:
    """The last user turn, or the text that the candidates continue. It may be empty."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._ends = text if len(text) <= 2 * _END_LENGTH else f"{text[:_END_LENGTH]}\n{text[-_END_LENGTH:]}"

    @cached_property
    def options(self) -> dict[str, str]:
        return find_options(self._ends)

    @cached_property
    def open_code(self) -> str:
        return open_code(self.text)

    @cached_property
    def words(self) -> set[str]:
        return {"it", "the", *normal_text(self._ends).split()}

    @cached_property
    def numbers(self) -> set[Fraction]:
        return {quantity.value for quantity in find_quantities(self._ends)}

    @cached_property
    def wants_name(self) -> bool:
        return re.match(r"(?i)\s*+(?:what|which|who|where)\b[^?\n]*+\?\s*+\Z", self._ends) is not None

    @cached_property
    def wants_year(self) -> bool:
        return _WANTS_YEAR.search(self._ends.lower()) is not None

    @cached_property
    def wants_number(self) -> bool:
        return _WANTS_NUMBER.search(self._ends.lower()) is not None
