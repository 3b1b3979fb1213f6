"""One answer in the making."""

from dataclasses import dataclass

from vllm_prism.decoding.state import DecodeState


@dataclass(slots=True, eq=False)
class Trajectory:
    """`score` is the verifier's latest, of this trajectory or of the parent that it was forked from."""

    id: int
    seed: int
    state: DecodeState
    score: float | None = None
    is_greedy: bool = False
