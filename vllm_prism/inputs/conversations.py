"""A row's text or conversation, checked, as OpenAI's messages."""

import json
from typing import Any

Message = dict[str, Any]

# ShareGPT has several names for a role. A chat template may drop a turn whose role it does not know.
_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "assistant"], "assistant"),
    **{role: role for role in ("system", "developer", "tool", "function", "ipython")},
}


class BadRow(ValueError):
    """Spoils one row, and not the run."""


def parsed(value: Any, name: str) -> Any:
    """A cell of a CSV file holds a list or an object as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadRow(f"{name} is not JSON ({error}); write such a cell with json.dumps") from None


def checked_text(text: Any, name: str = "the prompt") -> str:
    if not isinstance(text, str):
        raise BadRow(f"{name} must be text, not {type(text).__name__}")
    if not text.strip():
        raise BadRow(f"{name} is empty")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"{name} is not valid Unicode: it has {text[error.start]!a}") from None
    return text


def checked_messages(turns: Any) -> list[Message]:
    if not isinstance(turns, list):
        raise BadRow(f"messages must be a list of objects, not {type(turns).__name__}")
    messages = list(map(_message, turns))
    checked_text("".join(map(text_of, messages)))
    return messages


def without_reply(messages: list[Message]) -> tuple[list[Message], str | None]:
    """A dataset's conversation ends with the reply that it hopes for, which the model must not see."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    if end == len(messages):
        return messages, None
    if all(message["role"] == "system" for message in messages[:end]):
        raise BadRow("the conversation has no turn for the assistant to answer")
    return messages[:end], "\n".join(map(text_of, messages[end:]))


def with_system(messages: list[Message], system: str) -> list[Message]:
    if not has_system(messages):
        return [{"role": "system", "content": system}, *messages]
    if text_of(messages[0]) != system:
        raise BadRow("the row has one system prompt in system, and another in its messages")
    return messages


def has_system(messages: list[Message]) -> bool:
    return messages[0]["role"] in ("system", "developer")


def text_of(message: Message) -> str:
    content = message.get("content", "" if "tool_calls" in message else None)
    parts: list[Any] = content if isinstance(content, list) else [{"type": "text", "text": content}]
    if not all(
        isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in parts
    ):
        raise BadRow('a message\'s "content" must be text, or a list of text parts')
    return "".join(part["text"] for part in parts)


def _message(turn: Any) -> Message:
    match turn:
        case {"role": str(role)}:
            # Arrow gives every message every key that any of them has.
            message = {key: value for key, value in turn.items() if value is not None}
        case {"from": str(role)}:
            message = {"content": turn.get("value")}
        case _:
            raise BadRow(
                'messages must be a list of objects with "role" and "content", or "from" and "value"'
            )
    if (known := _ROLES.get(role.strip().lower())) is None:
        raise BadRow(f"a turn is from {role!r:.80}, not system, user, assistant or tool")
    return message | {"role": known}
