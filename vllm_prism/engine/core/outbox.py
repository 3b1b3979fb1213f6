"""What the scheduler has to tell each front end at the end of a step."""

import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import LogprobsLists

from vllm_prism.decoding.rows import Ranking
from vllm_prism.decoding.state import DecodeState

# vLLM's stand-in for minus infinity, which JSON can't hold.
_IMPOSSIBLE = -9999.0


class TokenLogprobs(NamedTuple):
    """A row of vLLM's `LogprobsLists`: the token first, and then the likeliest."""

    tokens: list[float]
    logprobs: list[float]
    rank: float


def token_logprobs(state: DecodeState, start: int, count: int) -> list[TokenLogprobs]:
    """Of the settled tokens from `start` on, with `count` others each. A fixed token is certain."""
    rows = []
    for offset, (token, logprob) in enumerate(
        zip(state.settled[start:], state.logprobs(start), strict=True), start
    ):
        ranking = state.rankings.get(offset)
        if ranking is None:
            others = [own for own in range(count) if own != token][: count - 1]
            ranking = Ranking([token, *others], [0.0] + [_IMPOSSIBLE] * len(others), 1)
        rows.append(
            TokenLogprobs(
                [token, *ranking.tokens[:count]], [logprob, *ranking.logprobs[:count]], ranking.rank
            )
        )
    return rows


class Outbox:
    """`by_client` holds an entry for each front end that is owed a message, even an empty one."""

    def __init__(self) -> None:
        self.by_client: dict[int, EngineCoreOutputs] = defaultdict(lambda: EngineCoreOutputs(outputs=[]))
        self._logprobs: dict[int, dict[int, list[TokenLogprobs]]] = defaultdict(dict)

    def add(self, client: int, output: EngineCoreOutput, logprobs: list[TokenLogprobs] | None) -> None:
        outputs = self.by_client[client].outputs
        if logprobs:
            self._logprobs[client][len(outputs)] = logprobs
        outputs.append(output)

    def take(self) -> dict[int, EngineCoreOutputs]:
        taken = {client: self.by_client.pop(client) for client in list(self.by_client)}
        for client, own in taken.items():
            own.timestamp = time.monotonic()
            if client in self._logprobs:
                own.packed_logprobs = _packed(self._logprobs.pop(client), len(own.outputs))
        return taken


def _packed(by_output: dict[int, list[TokenLogprobs]], num_outputs: int) -> LogprobsLists:
    rows = [row for own in by_output.values() for row in own]
    shape = len(rows), max(len(row.tokens) for row in rows)
    tokens, logprobs = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    for index, row in enumerate(rows):
        tokens[index, : len(row.tokens)], logprobs[index, : len(row.tokens)] = row.tokens, row.logprobs
    counts = np.array([len(by_output.get(index, ())) for index in range(num_outputs)])
    ranks = np.array([row.rank for row in rows], np.int64)
    return LogprobsLists(tokens, logprobs, ranks, (counts.cumsum() - counts).tolist())
