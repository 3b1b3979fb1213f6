"""From a row's columns to its request."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from vllm_prism.inputs import conversations, fields
from vllm_prism.inputs.conversations import BadRow, Message, checked_text, parsed
from vllm_prism.inputs.request import RowRequest

_OF_MESSAGES = ("messages", "conversations", "conversation")
# A user may well expect these to be sent.
_LOOK_ALIKES = (*fields.OF_A_BODY, "system_prompt", "max_new_tokens", "max_output_tokens", "input", "context")
_COLUMNS_SHOWN = 30


@dataclass(frozen=True)
class RowReader:
    """Column names match whatever their case.

    Attributes:
        column: The prompt's. Unset, it is `prompt` or `messages`, or failing those one of `fallbacks`.
        raw: Send text as it is, without the chat template.
        system: The system prompt of rows that have none.
        ignored: Columns that are only data, whatever their names suggest.
        is_prompt_only: Take the prompt as it stands and no other field, as the runs of format 1 did.
    """

    column: str | None = None
    raw: bool = False
    system: str | None = None
    ignored: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ("conversations", "conversation", "body")
    is_prompt_only: bool = False

    def matches(self, columns: Collection[str]) -> list[str]:
        """Those that could hold the prompt."""
        if self.column in columns:
            return [str(self.column)]
        if self.column is not None:
            return self._named(columns, [normal(self.column)])
        return self._named(columns, ("prompt", "messages")) or self._named(columns, self.fallbacks)

    def field_columns(self, columns: Collection[str]) -> list[str]:
        """Those that say how to answer."""
        if self.is_prompt_only:
            return []
        skipped = {*map(normal, self.ignored), *map(normal, self.matches(columns))}
        return [
            column for column in columns if fields.is_field(name := normal(column)) and name not in skipped
        ]

    def check(self, columns: Collection[str]) -> None:
        """Refuse an input with these columns if no row could work."""
        if not (matches := self.matches(columns)):
            raise ValueError(
                f"the input has {self._missing(columns)}. Name the prompt's column with --column, "
                "or add a header if those are not names"
            )
        if self.raw and (self.system or all(normal(column) in _OF_MESSAGES for column in matches)):
            raise ValueError("--raw sends text as it is, but messages and --system need the chat template")

    def notices(self, columns: Collection[str]) -> Iterable[str]:
        if honoured := self.field_columns(columns):
            yield f"Rows set their own {', '.join(honoured)}. If one is only data, pass --ignore-column NAME."
        if unused := [own for own in self._named(columns, _LOOK_ALIKES) if own not in self.matches(columns)]:
            yield f"These columns are only data, and do not change a reply: {', '.join(unused)}."

    def read(self, row: Mapping[str, Any]) -> RowRequest:
        """Raises `BadRow` if the row can't be answered, and `ValueError` if it has two prompts."""
        name, value = self._prompt_cell(row)
        stated = {normal(column): row[column] for column in self.field_columns(row) if is_filled(row[column])}
        is_raw = self.raw
        if name == "body" and self.column is None:
            body = _body_of(value)
            stated |= body
            name, is_raw = ("messages", is_raw) if "messages" in body else ("prompt", True)
            value = body[name]
        if isinstance(value, dict) or (
            isinstance(value, list) and all(isinstance(own, str) for own in value)
        ):
            raise BadRow(
                f"{name} holds several values, not text or a list of objects. If the file is stored by "
                "column, save one object a row, as pandas does with orient='records'"
            )
        settings, options = fields.settings_in(stated), fields.template_options_in(stated)
        is_conversation = name in _OF_MESSAGES or isinstance(value, list)
        if is_raw:
            if is_conversation or options or self.system or "system" in stated:
                raise BadRow("a raw prompt is text, and can't have messages, tools or a system prompt")
            return RowRequest(checked_text(value), settings)

        if is_conversation:
            messages = conversations.checked_messages(parsed(value, name))
        else:
            messages = [{"role": "user", "content": checked_text(value)}]
        reference = None
        if not (self.is_prompt_only or "continue_final_message" in options):
            messages, reference = conversations.without_reply(messages)
        return RowRequest(self._with_system(messages, stated.get("system")), settings, options, reference)

    def _prompt_cell(self, row: Mapping[str, Any]) -> tuple[str, Any]:
        if not (matches := self.matches(row)):
            raise BadRow(self._missing(row))
        filled = [column for column in matches if is_filled(row[column])]
        if len(filled) > 1:
            raise ValueError(f"a row has both {filled[0]!r} and {filled[1]!r}; choose one with --column")
        if not filled:
            raise BadRow("the prompt is empty")
        return normal(filled[0]), row[filled[0]]

    def _with_system(self, messages: list[Message], own: Any) -> list[Message]:
        if own is not None:
            return conversations.with_system(messages, checked_text(own, "system"))
        if self.system and not conversations.has_system(messages):
            return conversations.with_system(messages, self.system)
        return messages

    def _named(self, columns: Iterable[str], names: Collection[str]) -> list[str]:
        return [column for column in columns if normal(column) in names and column not in self.ignored]

    def _missing(self, columns: Iterable[str]) -> str:
        usual = "'question', " * ("question" in self.fallbacks) + "'prompt' or 'messages'"
        wanted = usual if self.column is None else repr(self.column)
        names = [repr(column[:80]) for column in columns]
        found = ", ".join(names[:_COLUMNS_SHOWN]) + (", ..." if len(names) > _COLUMNS_SHOWN else "")
        return f"no column named {wanted}; found {found or 'none'}"


def normal(column: str) -> str:
    return column.strip().casefold().replace(" ", "_").replace("-", "_")


def is_filled(cell: Any) -> bool:
    """pandas writes a missing value as NaN."""
    if isinstance(cell, str):
        return bool(cell.strip())
    return cell is not None and cell != [] and not (isinstance(cell, float) and math.isnan(cell))


def _body_of(cell: Any) -> dict[str, Any]:
    """The stated fields of a line in OpenAI's batch format."""
    body = parsed(cell, "body") if isinstance(cell, str) and cell.startswith("{") else cell
    if not isinstance(body, dict):
        raise BadRow("body is not an OpenAI request; if it holds the prompt, pass --column body")
    body = {name: value for name, value in body.items() if value is not None}
    if not body.keys() & {"messages", "prompt"}:
        raise BadRow("the body has no messages or prompt: only chat completions and completions are read")
    fields.check_body(body)
    return body
