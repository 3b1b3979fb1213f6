"""A model's text side: its control tokens, its chat markup, and text to ids and back."""

import functools
import json
from collections.abc import Iterable, Sequence
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

# Stand-ins for message text, rendered through the chat template to learn its markup.
_FIRST, _REPLY, _SECOND = "\ue000", "\ue001", "\ue002"


class Vocabulary:
    """What the search needs to know of a transformers fast tokenizer.

    Args:
        tokenizer: The checkpoint's tokenizer.
        mask_id: The token that stands for an unfilled position; -1 for a causal model.
        end_ids: The tokens that end a reply; the first is the one that ends a chat turn.

    Attributes:
        opening_ids: The chat markup before a user's message, up to its last control token.
        lead_in: The rest of that markup. The tokenizer would encode it together with the message.
        reply_header_ids: The markup from a user's message to the start of the reply.
    """

    def __init__(self, tokenizer: Any, mask_id: int, end_ids: Sequence[int]) -> None:
        self.mask_id = mask_id
        self.end_ids = tuple(end_ids)
        spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        self._markup = Tokenizer.from_str(json.dumps(spec))
        # With no added tokens, the spelling of a control token encodes as ordinary text.
        self._plain = Tokenizer.from_str(json.dumps(spec | {"added_tokens": []}))
        self._spelling = functools.cache(lambda token: self.decode([token], skip_special_tokens=False))
        self.yes_ids = self._single_tokens("Yes")
        self.no_ids = self._single_tokens("No")
        self.has_yes_and_no = bool(self.yes_ids and self.no_ids)

        opening = self._user_header = self._reply_header = ""
        if tokenizer.chat_template:
            opening, message, self._reply_header = _render(tokenizer, [_FIRST]).partition(_FIRST)
            if not message or _FIRST in self._reply_header:
                raise ValueError("The tokenizer's chat template must show a user's message once.")
            # What stands just before both a first and a later user message.
            later = _between_turns(tokenizer) or opening
            self._user_header = commonprefix([opening[::-1], later[::-1]])[::-1]  # noqa: RUF071
        controls = [token["content"] for token in spec["added_tokens"] if token["content"] in opening]
        cut = max((opening.rindex(control) + len(control) for control in controls), default=0)
        self.opening_ids, self.lead_in = self._encode_markup(opening[:cut]), opening[cut:]
        self.reply_header_ids = self._encode_markup(self._reply_header)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._markup.decode(ids, skip_special_tokens=skip_special_tokens)

    def spell(self, ids: Iterable[int]) -> str:
        """Each token's own text, joined: quicker than `decode`, but it breaks split characters."""
        return "".join(map(self._spelling, ids))

    def banned_ids(self, num_logits: int) -> list[int]:
        """The mask, and the rows of an output head that have no token."""
        known = set(self._markup.get_vocab().values()) - {self.mask_id}
        return [token for token in range(num_logits) if token not in known]

    def encode(self, text: str) -> list[int]:
        """Ids for `text`, none of them a control token, whatever it spells."""
        # Only the batch call can skip working out offsets.
        return self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def chat_prompt(self, message: str) -> list[int]:
        """One user message inside the chat template, up to where the reply starts."""
        return self.opening_ids + self.encode(self.lead_in + message) + self.reply_header_ids

    def lacks_chat_markup(self, text: str) -> bool:
        """Whether the model has a chat template that `text` has not been through."""
        return self._user_header not in text

    def split_prompt(self, ids: Sequence[int]) -> tuple[str, str]:
        """The last user turn and the assistant's prefill; a raw prompt is all question."""
        text = self.decode(ids, skip_special_tokens=False)
        if not self._user_header or self._user_header not in text:
            return self.decode(ids), ""
        question, _, replies = text.rpartition(self._user_header)[2].partition(self._reply_header)
        return question, replies.rpartition(self._reply_header)[2]

    def _encode_markup(self, text: str) -> list[int]:
        return self._markup.encode(text, add_special_tokens=False).ids

    def _single_tokens(self, word: str) -> tuple[int, ...]:
        spellings = [space + form for form in (word, word.lower(), word.upper()) for space in ("", " ")]
        encodings = map(self.encode, spellings)
        single = {ids[0] for ids in encodings if len(ids) == 1}
        # An unknown-word token is a single token too, but spells neither word.
        return tuple(sorted(i for i in single if self.decode([i]).strip().lower() == word.lower()))


def _render(tokenizer: Any, turns: Iterable[str]) -> str:
    roles = ("user", "assistant")
    messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(turns)]
    # A verifier answers at once, so a template that offers a thinking turn is told to leave it out.
    options = {"add_generation_prompt": True, "enable_thinking": False}
    return tokenizer.apply_chat_template(messages, tokenize=False, **options)


def _between_turns(tokenizer: Any) -> str:
    """The markup from a reply to the next message; empty if the template is for one turn alone."""
    try:
        return _render(tokenizer, [_FIRST, _REPLY, _SECOND]).partition(_REPLY)[2].partition(_SECOND)[0]
    except TemplateError:
        return ""
