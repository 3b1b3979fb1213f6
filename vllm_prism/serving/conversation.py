"""What a prompt asks, as a verifier is told it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from vllm_prism.decoding.vocabulary import Vocabulary

_INSTRUCTING = ("system", "developer")


class Turn(NamedTuple):
    role: str
    text: str


@dataclass(frozen=True)
class Conversation:
    """The turns before a reply.

    Attributes:
        prefill: The start that the prompt gives the reply.
        chat_template: The one that made the prompt, if that is not the model's own.
        notes: For the report.
        tool_names: Of the tools that the request offers.
    """

    turns: list[Turn]
    prefill: str = ""
    chat_template: str | None = None
    notes: list[str] = field(default_factory=list)
    tool_names: list[str] = field(default_factory=list)

    @classmethod
    def from_messages(
        cls, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any], chat_template: str | None
    ) -> "Conversation":
        """`options` are the chat template's other arguments."""
        turns = [
            Turn(message["role"], _text(message.get("content")) + _calls(message)) for message in messages
        ]
        has_prefill = options.get("continue_final_message") and turns and turns[-1].role == "assistant"
        prefill = turns.pop().text if has_prefill else ""
        given = [Turn(name, _as_json(options[name])) for name in ("tools", "documents") if options.get(name)]
        tools = [tool for tool in options.get("tools") or () if isinstance(tool, Mapping)]
        names = [name for tool in tools if (name := tool.get("function", tool).get("name"))]
        return cls(given + turns, prefill, chat_template, tool_names=names)

    @classmethod
    def from_prompt(cls, prompt: Sequence[int], vocabulary: Vocabulary) -> "Conversation":
        """Found by the chat template's markup. A prompt with none is all question."""
        markup = vocabulary.markup
        text = vocabulary.decode(prompt, skip_special_tokens=False)
        skips_template = vocabulary.lacks_chat_markup(text)
        if skips_template or not markup.user_header:
            note = "the prompt did not go through the chat template, which an Instruct model needs"
            question = Turn("user", vocabulary.without_controls(text))
            return cls([question], notes=[note] if skips_template else [])
        preamble, *exchanges = text.split(markup.user_header)
        turns = []
        # The system prompt that a template adds by itself says nothing of this request.
        if preamble + markup.user_header != markup.opening:
            instructions = vocabulary.without_controls(preamble).strip()
            turns.append(Turn("system", re.sub(r"(?i)\A(?:<role>)?system(?:</role>)?\s*", "", instructions)))
        for exchange in exchanges:
            asked, _, replies = exchange.replace(markup.reply_header, markup.turn_change).partition(
                markup.turn_change or "\0"
            )
            turns.append(Turn("user", vocabulary.without_controls(asked)))
            turns.append(Turn("assistant", vocabulary.without_controls(replies).rstrip()))
        prefill = replies.rpartition(markup.turn_change or "\0")[2]
        return cls([turn for turn in turns[:-1] if turn.text or turn.role == "user"], prefill)

    def followed_by(self, suffix: str) -> "Conversation":
        """With the text that the reply must lead into."""
        return replace(self, turns=[*self.turns, Turn("text after the reply", suffix)])

    @property
    def question(self) -> str:
        """The last user turn."""
        return self.turns[self._last_question].text if self.turns else ""

    @property
    def num_earlier(self) -> int:
        """How many turns `transcript` can leave out."""
        return max(0, len(self.turns) - 1)

    def transcript(self, num_left_out: int = 0) -> str:
        """The oldest turns are left out first, and a system prompt last. The question always stays."""
        last = self._last_question
        by_need = sorted(
            range(len(self.turns)), key=lambda index: (index == last, self.turns[index].role in _INSTRUCTING)
        )
        kept = [self.turns[index] for index in sorted(by_need[num_left_out:])]
        if len(kept) == 1:
            return kept[0].text
        return "\n\n".join(f"{turn.role.capitalize()}: {turn.text}" for turn in kept)

    @property
    def _last_question(self) -> int:
        users = (index for index, turn in enumerate(self.turns) if turn.role == "user")
        return max(users, default=len(self.turns) - 1)


def _text(content: str | list[Mapping[str, Any]] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part.get("text", "") for part in content)
    return content or ""


def _calls(message: Mapping[str, Any]) -> str:
    return "".join(f"\n{_as_json(call.get('function', call))}" for call in message.get("tool_calls") or ())


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
