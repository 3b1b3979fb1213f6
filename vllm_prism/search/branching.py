"""A prune: who survives it, who gets a child, and what the child masks again."""

from collections.abc import Iterator
from typing import NamedTuple

from vllm_prism.config.settings import Settings
from vllm_prism.decoding import seeds
from vllm_prism.decoding.trajectory import Trajectory


class Cut(NamedTuple):
    """A prune's rivals, best first; and how many are within the margin, deserve a place, and get one."""

    ranked: list[Trajectory]
    num_close: int
    num_deserving: int
    num_kept: int


def choose_survivors(scored: list[Trajectory], target: int, settings: Settings) -> Cut:
    """The best few, and any that the verifier does not clearly put below the best."""
    ranked = sorted(scored, key=lambda trajectory: -(trajectory.score or 0))
    floor = (ranked[0].score or 0) - settings.prune_margin
    num_close = sum((trajectory.score or 0) > floor for trajectory in ranked)
    num_deserving = max(settings.survivors, num_close)
    return Cut(ranked, num_close, num_deserving, min(num_deserving, target))


def choose_parents(survivors: list[Trajectory], target: int, settings: Settings) -> Iterator[Trajectory]:
    """The parent of each new child: whichever survivor has fewest descendants for its weight."""
    weights = [1.0] * len(survivors)
    if settings.branching == "by_score" and survivors[0].score:
        weights = [survivor.score or 0 for survivor in survivors]
    counts = [1] * len(survivors)
    for _ in range(target - len(survivors)):
        index = max(range(len(survivors)), key=lambda index: weights[index] / (counts[index] + 0.5))
        counts[index] += 1
        yield survivors[index]


def choose_remasked(child: Trajectory, settings: Settings, is_constrained: bool) -> list[int]:
    """A few of its least confident tokens, or under a grammar its last, by position in the answer."""
    state = child.state
    pool = list(state.committed())
    if is_constrained:
        return pool[max(0, len(pool) - settings.remask_count) :]
    if settings.remask_by == "entropy":
        pool.sort(key=lambda offset: -state.entropies[offset])
    else:
        pool.sort(key=state.top_probabilities.__getitem__)
    if settings.remask_by != "random":
        del pool[settings.remask_pool :]
    pool.sort(key=lambda offset: seeds.derive(child.seed, offset))
    return sorted(pool[: settings.remask_count])
