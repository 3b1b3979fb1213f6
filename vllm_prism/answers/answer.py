"""What a candidate answers."""

from collections.abc import Hashable
from typing import Literal, NamedTuple

Kind = Literal[
    "choice", "truth", "number", "expression", "time", "parts", "text", "json", "code", "broken code"
]


class Answer(NamedTuple):
    """Answers of one `kind` and `value` are equal, unless their units differ.

    Attributes:
        text: How it is shown. An expression's `value` is its LaTeX.
        unit: In one spelling; empty if it has none.
        variable: The x of "x = 5", which tells two numbers apart where no unit does.
        label: The words that follow a choice's letter.
    """

    text: str
    kind: Kind
    value: Hashable
    unit: str = ""
    variable: str = ""
    label: str = ""

    @property
    def text_with_unit(self) -> str:
        return f"{self.text} {self.unit}" if self.unit else self.text
