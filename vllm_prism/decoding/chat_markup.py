"""What a chat template puts around messages."""

from collections.abc import Iterable
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError

# Stand-ins for message text, rendered through the chat template to learn its markup.
_FIRST, _REPLY, _SECOND = "\ue000", "\ue001", "\ue002"


class ChatMarkup(NamedTuple):
    """All empty for a model that has no chat template.

    Attributes:
        opening: All that precedes a lone user's message, with any system prompt that the template adds.
        user_header: What stands just before both a first and a later user's message.
        reply_header: What stands between a user's message and the reply, with thinking turned off.
        turn_change: The start of that, which stands there with thinking on too.
    """

    opening: str = ""
    user_header: str = ""
    reply_header: str = ""
    turn_change: str = ""


def learn_markup(tokenizer: Any, template: str | None) -> ChatMarkup:
    """Of `template`, or else of the tokenizer's own."""
    if not (template or tokenizer.chat_template):
        return ChatMarkup()

    def render(turns: Iterable[str], is_thinking: bool = False) -> str:
        roles = ("user", "assistant")
        messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(turns)]
        # A verifier answers at once, so a template that offers a thinking turn is told to leave it out.
        options = {"add_generation_prompt": True, "enable_thinking": is_thinking}
        return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)

    opening, message, reply_header = render([_FIRST]).partition(_FIRST)
    if not message or _FIRST in reply_header:
        raise ValueError("The tokenizer's chat template must show a user's message once.")
    try:
        later = render([_FIRST, _REPLY, _SECOND]).partition(_REPLY)[2].partition(_SECOND)[0]
    except TemplateError:  # The template is for one turn alone.
        later = ""
    # By tokens, since two control tokens may end in the same characters.
    backwards = [
        tokenizer.encode(text, add_special_tokens=False)[::-1] for text in (opening, later or opening)
    ]
    header_ids = commonprefix(backwards)[::-1]  # noqa: RUF071
    user_header = tokenizer.decode(header_ids, clean_up_tokenization_spaces=False)
    with_thinking = render([_FIRST], is_thinking=True).partition(_FIRST)[2]
    return ChatMarkup(opening, user_header, reply_header, commonprefix([reply_header, with_thinking]))  # noqa: RUF071


def learn_exchange(tokenizer: Any) -> tuple[str, str, str]:
    """What stands before, between and after a question and its finished answer."""
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": _FIRST}, {"role": "assistant", "content": _REPLY}]
        before, _, rest = tokenizer.apply_chat_template(messages, tokenize=False).partition(_FIRST)
        between, _, after = rest.partition(_REPLY)
        return before, between, after
    # With no template, the two are a pair of texts, as for a cross-encoder.
    pair, parts, num_begun = tokenizer("a", "a"), ["", "", ""], 0
    for token, text_index in zip(pair.tokens(), pair.sequence_ids(), strict=True):
        if text_index is None:
            parts[num_begun] += token
        else:
            num_begun = text_index + 1
    return parts[0], parts[1], parts[2]
