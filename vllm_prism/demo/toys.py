"""The packaged toys, as the commands know them."""

from collections.abc import Callable
from dataclasses import dataclass

from vllm_prism import DEMO_MODEL, DEMO_SUMS_MODEL
from vllm_prism.demo import pairs, sums


@dataclass(frozen=True)
class Toy:
    """A model and the problems that it knows.

    Attributes:
        task: Its name for `eval --task`.
        title: Its name in `eval`'s tables and plots.
        problems: Takes a count and a seed.
        num_shown: How many problems `demo` answers, unless told.
        remark: What `demo` says under its table.
    """

    model: str
    task: str
    title: str
    problems: Callable[..., list[dict[str, str]]]
    num_shown: int
    remark: str


TOYS = {
    "pairs": Toy(
        model=DEMO_MODEL,
        task="demo",
        title="Demo model",
        problems=pairs.problems,
        num_shown=300,
        remark="A reply here takes six steps, and trajectories that are alike share them. "
        "Longer replies save more: try --toy sums.",
    ),
    "sums": Toy(
        model=DEMO_SUMS_MODEL,
        task="demo-sums",
        title="Demo model (sums)",
        problems=sums.problems,
        num_shown=20,
        remark="Replies here are long, and telling methods apart takes hundreds of problems: "
        "see vllm-prism eval --task demo-sums.",
    ),
}
