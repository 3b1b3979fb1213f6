"""What a candidate answers."""

from collections.abc import Hashable
from typing import Literal, NamedTuple

Kind = Literal[
    "choice", "truth", "number", "expression", "time", "parts", "text", "json", "code", "broken code"
]


class Answer(NamedTuple):
    """Answers of one `kind` and `value` are equal, unless their units or qualifiers differ.

    Attributes:
        text: How it is shown. An expression's `value` is its LaTeX.
        unit: In one spelling; empty if it has none.
        qualifier: What else it is said of: the x of "x = 5", or the north of "5 km north".
        label: The words that follow a choice's letter.
    """

    text: str
    kind: Kind
    value: Hashable
    unit: str = ""
    qualifier: str = ""
    label: str = ""

    @property
    def in_full(self) -> str:
        """With the unit and the qualifier, where `text` leaves them out."""
        qualifier = "" if self.qualifier in self.text else self.qualifier
        return " ".join(filter(None, (self.text, self.unit, qualifier)))
