"""One question of an evaluation."""

from dataclasses import dataclass, field
from typing import Any

from vllm_prism.inputs.conversations import Message


@dataclass(frozen=True)
class Problem:
    """What is asked, and what makes a reply to it right.

    Attributes:
        prompt: The text of the last turn.
        answer: The right answer, unless the reply is code.
        opening: Code that comes before the reply's, which may continue it.
        tests: Code that raises unless the reply's code is right.
        kind: The vote's `task` that a reply is read as, where the benchmark does not settle that.
        messages: The whole conversation, unless it is one user turn.
        settings: Those that its row states.
        template_options: Its row's arguments of `LLM.chat`.
        solution: A right reply, for when it is shown as an example.
        row: As it was in the file, for the user's grader.
    """

    prompt: str
    answer: str | None = None
    opening: str = ""
    tests: str = ""
    kind: str | None = None
    messages: list[Message] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    template_options: dict[str, Any] = field(default_factory=dict)
    solution: str | None = None
    row: dict[str, Any] = field(default_factory=dict)

    @property
    def conversation(self) -> list[Message]:
        return self.messages or [{"role": "user", "content": self.prompt}]

    def saved(self) -> dict[str, Any]:
        """Its line of problems.jsonl."""
        always = {name: getattr(self, name) for name in ("prompt", "answer", "opening", "tests")}
        optional = ("kind", "messages", "settings", "template_options")
        return always | {name: value for name in optional if (value := getattr(self, name))}
