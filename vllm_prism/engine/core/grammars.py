"""vLLM's grammar back ends and reasoning parsers, as a search's matchers."""

import threading
from typing import Any

import numpy as np
import torch
from vllm.utils.math_utils import cdiv
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from vllm_prism.decoding.constraint import Matcher
from vllm_prism.decoding.logit_edits import bitmask
from vllm_prism.decoding.model_info import ModelInfo


class GrammarError(ValueError):
    """A grammar that passed vLLM's checks did not compile."""


class Grammars:
    def __init__(self, manager: StructuredOutputManager, model: ModelInfo) -> None:
        self._manager = manager
        self._model = model
        self._lock = threading.Lock()
        # It would compile one matcher for each request, on threads that a slow grammar keeps from the others.
        manager.grammar_init = lambda request: None  # type: ignore[method-assign]

    def new_matcher(self, request: Request) -> Matcher:
        """Call on any thread. The back ends keep what they have compiled."""
        state: Any = request.structured_output_request
        with self._lock:
            backend = self._manager._get_backend(state.params._backend)
        end_ids = set(self._model.vocabulary.end_ids)
        kind, text = state.structured_output_key
        try:
            grammar = backend.compile_grammar(kind, text, end_ids)
        except Exception as error:
            raise GrammarError(f"The structured output did not compile: {error!a:.500}") from None
        matcher = _GrammarMatcher(grammar, self._model.num_logits)
        if reasoner := self._reasoner(request):
            return _AfterThinking(matcher, reasoner, request.prompt_token_ids or [], self._model)
        return matcher

    def _reasoner(self, request: Request) -> Any:
        """The operator's reasoning parser, if the reply starts with thinking that is left free."""
        manager, state = self._manager, request.structured_output_request
        assert state is not None
        if (
            manager.enable_in_reasoning
            or state.reasoning_ended
            or not (reasoner := manager._get_reasoner(request))
        ):
            return None
        has_ended = state.reasoning_ended is None and reasoner.is_reasoning_end(
            request.prompt_token_ids or []
        )
        return None if has_ended else reasoner


class _GrammarMatcher:
    def __init__(self, grammar: StructuredOutputGrammar, vocab_size: int) -> None:
        self._grammar = grammar
        self._width = cdiv(vocab_size, 32)

    def allowed(self) -> np.ndarray:
        mask = np.zeros((1, self._width), np.int32)
        self._grammar.fill_bitmask(torch.from_numpy(mask), 0)
        return mask[0]

    def num_accepted(self, tokens: list[int]) -> int:
        # The back ends differ on an end token, but each allows it in its bitmask just where it may come.
        num_valid = len(self._grammar.validate_tokens(tokens))
        return num_valid or int(self.allowed()[tokens[0] // 32]) >> tokens[0] % 32 & 1

    def advance(self, tokens: list[int]) -> None:
        if tokens and not self._grammar.accept_tokens("", tokens):
            raise ValueError("the grammar refused tokens that it had allowed")

    def reset(self) -> None:
        self._grammar.reset()


class _AfterThinking:
    """Allows anything but the reply's end until the thinking is over, and then what `matcher` does."""

    def __init__(self, matcher: Matcher, reasoner: Any, prompt: list[int], model: ModelInfo) -> None:
        self._matcher = matcher
        self._reasoner = reasoner
        self._prompt = prompt
        # Such a token, as a tool call's first, both ends the thinking and starts the answer.
        self._openers = set(reasoner.implicit_reasoning_end_token_ids or ())
        self._banned = {
            *model.vocabulary.end_ids,
            *(own for own in self._openers if not matcher.num_accepted([own])),
        }
        self._while_thinking = bitmask(model.num_logits, self._banned, are_allowed=False)
        self._thoughts: list[int] | None = prompt[:]

    def allowed(self) -> np.ndarray:
        return self._matcher.allowed() if self._thoughts is None else self._while_thinking

    def num_accepted(self, tokens: list[int]) -> int:
        if self._thoughts is None:
            return self._matcher.num_accepted(tokens)
        for index, token in enumerate(tokens):
            if token in self._banned:
                return index
            if self._ends_thinking(self._thoughts + tokens[: index + 1]):
                return index + 1
        return len(tokens)

    def advance(self, tokens: list[int]) -> None:
        for index, token in enumerate(tokens):
            if self._thoughts is None:
                return self._matcher.advance(tokens[index:])
            self._thoughts.append(token)
            if self._ends_thinking(self._thoughts):
                self._thoughts = None
                self._matcher.advance([token] if token in self._openers else [])

    def reset(self) -> None:
        self._thoughts = self._prompt[:]
        self._matcher.reset()

    def _ends_thinking(self, tokens: list[int]) -> bool:
        return tokens[-1] in self._openers or self._reasoner.is_reasoning_end_streaming(tokens, tokens[-1:])
