"""The parts of a reply that don't answer the question, and replies that never do."""

import re

_THINKING_TAG = r"(?:think|thinking|thought)"
_THINKING_STARTS = re.compile(rf"<{_THINKING_TAG}>|\[THINK\]|<\|begin_of_thought\|>")
_THINKING_ENDS = re.compile(rf"</{_THINKING_TAG}>|\[/THINK\]|<\|end_of_thought\|>")

_TURN_ENDS = re.compile(r"<\|(?:im_end|im_start|eot_id|endoftext|role_end)\|>")
_NEW_QUESTION = re.compile(
    r"\n[#*\[ ]{0,6}(?:Q|(?:New |Next )?(?:Question|Problem)|Exercise|Instruction|User|Human|USER"
    r"|Frage|Pregunta|Pergunta|Domanda|Вопрос|问题?|题目|問題?|質問|질문|문제)\*{0,2} ?[:：\]]"
)

_COURTESY = (
    r"sure(?: thing)?|ok(?:ay)?|certainly|of course|got it|understood|hmm+|well|sorry|thanks|thank you"
)
_STUB = re.compile(
    rf"[\s!-/:-@\[-`{{-~…。]*+(?:(?:{_COURTESY}|n/a|unknown|unclear|summary|answer|response)[\W_]*+)*+"
    r"(?:here(?:'s| is| are| you go)\b[^:\n]*+:?)?",
    re.IGNORECASE,
)
_REFUSAL = re.compile(
    r"\b(?:I(?: am|'m) (?:sorry|afraid|unable|not (?:sure|able|certain))|I apologi[sz]e|as an AI|no idea"
    r"|I (?:do not|don't) (?:know|have|understand)|I (?:can ?not|can't|won't) (?!wait|believe))\b"
    r"|^(?:\w++,? )?not sure|抱歉|不知道|无法回答|わかりません|申し訳",
    re.IGNORECASE,
)
_MAX_STUB_LENGTH = 200


def without_thinking(text: str) -> str:
    """What follows the model's last thought, up to any that it left open. A prompt may open the first."""
    return _THINKING_STARTS.split(_THINKING_ENDS.split(text)[-1], maxsplit=1)[0]


def first_turn(text: str) -> str:
    return _TURN_ENDS.split(text, maxsplit=1)[0]


def before_new_question(text: str) -> str | None:
    """The text up to where the model asks itself another question, if it does."""
    question = _NEW_QUESTION.search(text, len(text) - len(text.lstrip()))
    return text[: question.start()] if question else None


def is_stub(text: str) -> bool:
    """Whether this is a courtesy with nothing after it, or a short refusal."""
    text = text.strip().replace("’", "'")
    return len(text) <= _MAX_STUB_LENGTH and bool(_STUB.fullmatch(text) or _REFUSAL.search(text))
