"""A model's text side: its control tokens, its chat markup, and text to ids and back."""

import copy
import functools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from vllm_prism.decoding.chat_markup import learn_markup


class Markup(NamedTuple):
    """The tokens from a text's first control token to its last, and the text before and after them."""

    before: str
    ids: list[int]
    after: str


class Vocabulary:
    """What the search needs to know of a transformers fast tokenizer.

    Args:
        tokenizer: The checkpoint's tokenizer.
        mask_id: The token that stands for an unfilled position; -1 for a causal model.
        end_ids: The tokens that end a reply; the first is the one that ends a chat turn.

    Attributes:
        markup: Of the chat template.
        opening_ids: The chat markup before a user's message, up to its last control token.
        lead_in: The rest of that markup. The tokenizer would encode it together with the message.
        reply_header_ids: The markup from a user's message to the start of the reply.
    """

    def __init__(self, tokenizer: Any, mask_id: int, end_ids: Sequence[int]) -> None:
        self.mask_id = mask_id
        self.end_ids = tuple(end_ids)
        spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        self._tokenizer = tokenizer
        self._controls = [token["content"] for token in spec["added_tokens"]]
        special = [re.escape(token["content"]) for token in spec["added_tokens"] if token["special"]]
        self._special = re.compile("|".join(special))
        self._with_controls = Tokenizer.from_str(json.dumps(spec))
        # With no added tokens, the spelling of a control token encodes as ordinary text.
        self._plain = Tokenizer.from_str(json.dumps(spec | {"added_tokens": []}))
        self._spelling = functools.cache(lambda token: self.decode([token], skip_special_tokens=False))
        self.yes_ids = self._single_tokens("Yes")
        self.no_ids = self._single_tokens("No")
        self.has_yes_and_no = bool(self.yes_ids and self.no_ids)
        self._learn_markup(None)
        self.with_template = functools.lru_cache(maxsize=8)(self._with_template)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._with_controls.decode(ids, skip_special_tokens=skip_special_tokens)

    def spell(self, ids: Iterable[int]) -> str:
        """Each token's own text, joined: quicker than `decode`, but it breaks split characters."""
        return "".join(map(self._spelling, ids))

    def banned_ids(self, num_logits: int) -> list[int]:
        """The mask, and the rows of an output head that have no token."""
        known = set(self._with_controls.get_vocab().values()) - {self.mask_id}
        return [token for token in range(num_logits) if token not in known]

    def encode(self, text: str) -> list[int]:
        """Ids for `text`, none of them a control token, whatever it spells."""
        # Only the batch call can skip working out offsets.
        return self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def chat_prompt(self, message: str) -> list[int]:
        """One user message inside the chat template, up to where the reply starts."""
        return self.opening_ids + self.encode(self.lead_in + message) + self.reply_header_ids

    def split_markup(self, markup: str) -> Markup:
        """A tokenizer encodes the text at either end of it together with what stands beside that."""
        found = [control for control in self._controls if control in markup]
        if not found:
            return Markup("", [], markup)
        start = min(map(markup.index, found))
        end = max(markup.rindex(control) + len(control) for control in found)
        return Markup(markup[:start], self._encode_markup(markup[start:end]), markup[end:])

    def lacks_chat_markup(self, text: str) -> bool:
        """Whether the model has a chat template that `text` has not been through."""
        return self.markup.user_header not in text

    def without_controls(self, text: str) -> str:
        return self._special.sub("", text)

    def _with_template(self, template: str) -> "Vocabulary":
        """The same tokens under another chat template."""
        other = copy.copy(self)
        other._learn_markup(template)
        return other

    def _learn_markup(self, template: str | None) -> None:
        self.markup = opening, _, reply_header, _ = learn_markup(self._tokenizer, template)
        before, ids, self.lead_in = self.split_markup(opening)
        self.opening_ids = self.encode(before) + ids
        self.reply_header_ids = self._encode_markup(reply_header)

    def _encode_markup(self, text: str) -> list[int]:
        return self._with_controls.encode(text, add_special_tokens=False).ids

    def _single_tokens(self, word: str) -> tuple[int, ...]:
        spellings = [space + form for form in (word, word.lower(), word.upper()) for space in ("", " ")]
        encodings = map(self.encode, spellings)
        single = {ids[0] for ids in encodings if len(ids) == 1}
        # An unknown-word token is a single token too, but spells neither word.
        return tuple(sorted(i for i in single if self.decode([i]).strip().lower() == word.lower()))
