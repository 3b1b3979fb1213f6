"""An answer that a reply gives in words: after "the answer is", on its own, or in the question's terms."""

import re

from vllm_prism.answers.answer import Answer
from vllm_prism.answers.boxes import is_placeholder
from vllm_prism.answers.conclusions import (
    MAX_SENTENCE_LENGTH,
    sentences,
)
from vllm_prism.answers.notation import as_words, normal_text, tidy
from vllm_prism.answers.numbers import writes_decimal_commas
from vllm_prism.answers.question import Question
from vllm_prism.answers.values import match_verdict, read_value

_MAX_STATEMENTS = 8
_MAX_SHORT_WORDS = 5
_MAX_SHORT_IDEOGRAPHS = 12
_ANSWER_WORDS = (
    "answer|antwort|lösung|réponse|respuesta|resposta|risposta|antwoord|ответ|odpowiedź|cevap|jawabannya"
    "|jawaban|đáp án|उत्तर|الإجابة|الجواب|答案|答え|正解|정답|答|选|choice|option"
)
_LINKS = (
    "is|was|would be|should be|must be|will be|ist|lautet|est|es|é|è|to|adalah|là|هي|هو|应该是|是|为|為|は|은"
)
_ANSWER_WORD = re.compile(_ANSWER_WORDS)
_QUALIFIER = r" (?:to|for) [^.:\n]{1,80}?| (?:choice|option|here|finale?|correct[ae]|corrett?a)"
_LINK = re.compile(
    rf"(?:s?(?:{_QUALIFIER})?[ *_]*+"
    rf"(?:(?:{_LINKS})(?!(?<=[a-z])[a-z])[ *_]*+[:：]?|[:：=—]|(?<=[a-z*])(?=\r?\n))"
    r"|(?<=[选答])择?(?=[ (（]?[a-j]))[\s*_]*+(?:- (?=\w))?"
)
_UNCOMMITTED = re.compile(r"\b(?:if|whether|suppose|assume|wrong|incorrect|check|verify)\b[^.:,\n]*+\Z")
_PICKED = re.compile(r"(?:correct|best|right|final|my) \Z")
_STARTS_WORKING = re.compile(r"(?![A-Za-z] ?=[^=]*+\Z)[^(]*=|[A-Za-z']{2,}+,? \S++ \S|1\.\Z")
_LAST_LINE_OF_GSM8K = re.compile(r"\nA: ([-$]?\d[^\n]{0,40})\s*+\Z")
_NO_ANSWER = re.compile(
    r"(?:not|as follows|below|above|correct|right|wrong|simple|clear|based|given|unknown|that|this|to|in the"
    r"|step|first,|let|here)\b|```",
    re.IGNORECASE,
)
# It goes through the options in turn, or is only the "A:" of a transcript.
_PICKS_NONE = re.compile(r"\n\W{0,3}[A-Ja-j][.):] | \(?[B-J]\) .{1,80} \(?[C-J]\) |\AA:\Z")
_NAME = re.compile(r"[A-Z]\w++(?: [A-Z]\w++){0,3}(?=,|\.?\Z)")
_DISOWNED = re.compile(r"\bbut\b.{0,30}\b(?:wrong|incorrect)\b")


def stated_answer(text: str) -> Answer | None:
    """What follows the last "the answer is", in any of the common languages, that a value does follow."""
    lowered = text.lower() if text.isascii() else text.replace("İ", "I").lower()
    for word in reversed(list(_ANSWER_WORD.finditer(lowered))[-_MAX_STATEMENTS:]):
        before = lowered[max(0, word.start() - 30) : word.start()]
        link = _LINK.match(lowered, word.end())
        if (
            not link
            or _UNCOMMITTED.search(before)
            or (word[0] in ("choice", "option") and not _PICKED.search(before))
        ):
            continue
        statement, *more = sentences(text[link.end() : link.end() + MAX_SENTENCE_LENGTH]) or [""]
        # "Answer:" also heads a whole solution.
        is_heading = more and not re.search("[a-z]", link[0]) and _STARTS_WORKING.match(statement)
        if is_heading or is_placeholder(statement) or statement.endswith(":") or _DISOWNED.search(statement):
            continue
        answer = read_value(statement, writes_decimal_commas(before + word[0]))
        if answer and (answer.kind != "text" or (is_short(answer.text) and not _NO_ANSWER.match(statement))):
            return answer
    last_line = _LAST_LINE_OF_GSM8K.search(text[-50:])
    return read_value(last_line[1]) if last_line else None


def bare_answer(text: str) -> Answer | None:
    """A reply that is only a value, or that opens with a choice, or with yes or no."""
    text = text.strip()
    first, *others = sentences(text[:MAX_SENTENCE_LENGTH]) or [text[:MAX_SENTENCE_LENGTH]]
    if verdict := match_verdict(as_words(tidy(first))):
        return None if verdict.kind == "choice" and _PICKS_NONE.search(text) else verdict
    answer = None if others or len(text) > MAX_SENTENCE_LENGTH else read_value(first)
    if not answer:
        return None
    if answer.kind == "text":
        return answer if is_short(text) and not text.endswith(":") else None
    # A sentence that holds an amount is for `concluding_answer` to judge.
    return answer if not re.match(r"\W*+[^\W\d]++\W++[^\W\d]{2}", text) or answer.kind != "number" else None


def echoed_answer(text: str, question: Question) -> Answer | None:
    """The Paris of "The capital of France is Paris", where the question has the other words."""
    first, *others = sentences(text[:MAX_SENTENCE_LENGTH]) or [""]
    sides = re.split(r" (?:is|was|are|were) ", first, maxsplit=1)
    for echo, rest in (sides, sides[::-1]) if len(sides) == 2 else ():
        if not set(normal_text(echo).split()) <= question.words:
            continue
        if question.wants_name and (name := _NAME.match(rest)):
            return read_value(name[0])
        if not others and is_short(rest):
            return read_value(rest)
    return None


def is_short(text: str) -> bool:
    return len(text.split()) <= _MAX_SHORT_WORDS and len(re.findall("[ぁ-鿿]", text)) <= _MAX_SHORT_IDEOGRAPHS
