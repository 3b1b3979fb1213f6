"""The conventions of a model family that the search depends on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Conventions:
    """How a family's forward pass reads a canvas, and the settings that suit it.

    Attributes:
        shift: The prediction for position i is in the output for position i - shift.
        block_causal: A position sees up to the end of its own block only, and blocks are counted
            from the prompt's first token. Otherwise it sees everything, and they start at the answer.
        trained_block: The block of that attention, if the checkpoint fixes it. Otherwise it is the
            request's `block_length`.
        aligns_to_reply: Its attention blocks are counted from the prompt's end, so the first may be short,
            and the last ends with the reply.
        spreads_commits: A step's quota is the masks left over the steps left, not a fixed share of a block.
        can_edit: Its checkpoints may have learnt to rewrite committed tokens.
        defaults: Settings that differ from the declared defaults.
        reference: From `max_tokens` and `task`, what `preset="reference"` adds for this family.
    """

    shift: int = 0
    block_causal: bool = False
    trained_block: int | None = None
    aligns_to_reply: bool = False
    spreads_commits: bool = False
    can_edit: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)
    reference: Callable[[int, str], Mapping[str, Any]] = lambda max_tokens, task: {}

    def attention_block(self, block_length: int) -> int:
        """The length of a block of block-causal attention; 0 if attention is bidirectional."""
        return (self.trained_block or block_length) if self.block_causal else 0
