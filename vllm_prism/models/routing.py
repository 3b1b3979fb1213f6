"""How a family's mixture of experts chooses among them."""

from collections.abc import Collection
from typing import NamedTuple


class Routing(NamedTuple):
    """Softmax over all experts; or, with `groups`, biased sigmoids among the best `top_groups` of those.

    Attributes:
        layers: Those that have experts.
        renormalize: Whether the chosen experts' weights are made to sum to 1.
        scale: What their output is then multiplied by.
        num_shared: How many more experts every token uses.
    """

    layers: Collection[int]
    renormalize: bool
    groups: int | None = None
    top_groups: int | None = None
    scale: float = 1.0
    num_shared: int = 0
