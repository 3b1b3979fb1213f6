"""Where a reply gives its answer: in a marker, after "the answer is", on its own, or as it concludes.

Each search is linear in the text, and only a bounded part of what it finds is read.
"""

import re
from collections.abc import Container, Sequence
from fractions import Fraction

from vllm_prism.answers.answer import Answer
from vllm_prism.answers.boxes import Box, find_boxes, is_placeholder
from vllm_prism.answers.notation import as_words, normal_text, tidy
from vllm_prism.answers.numbers import find_quantities, in_english_digits, writes_decimal_commas
from vllm_prism.answers.question import Question
from vllm_prism.answers.values import amounts, as_number, match_verdict, read_value

_MAX_STATEMENT_LENGTH = 400
_MAX_STATEMENTS = 8
_MAX_SHORT_WORDS = 5
_MAX_SHORT_IDEOGRAPHS = 12

_PART_LABEL = re.compile(r"(?:^|\s)[*_]{0,2}(?:\(?([a-e])\)|[Pp]art \(?([a-eA-E1-5])\b)")
_BETWEEN_PARTS = re.compile(r"(?:[\s$,;]|\\[()\[\]]|\\q?quad|\band\b|\bor\b)*+(?P<variable>[A-Za-z] ?= ?)?")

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
_RETRACTION = re.compile(r"\b(?:wait|correction|mistake|actually|oops)\b", re.IGNORECASE)
_UNCOMMITTED = re.compile(r"\b(?:if|whether|suppose|assume|wrong|incorrect|check|verify)\b[^.:,\n]*+\Z")
_PICKED = re.compile(r"(?:correct|best|right|final|my) \Z")
_STARTS_WORKING = re.compile(r"(?![A-Za-z] ?=[^=]*+\Z)[^(]*=|[A-Za-z']{2,}+,? \S++ \S|1\.\Z")
_LAST_LINE_OF_GSM8K = re.compile(r"\nA: ([-$]?\d[^\n]{0,40})\s*+\Z")
_NO_ANSWER = re.compile(
    r"(?:not|as follows|below|above|correct|right|wrong|simple|clear|based|given|unknown|that|this|to|in the"
    r"|step|first,|let|here)\b|```",
    re.IGNORECASE,
)
# A full stop after an initial, or a short title, ends no sentence.
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Dr|St|sq)\.)[*]*+\s++|\n\s*+|(?<=[。！？])")
_DISPLAYED = re.compile(r"\\\[(.*?)\\\]|\$\$(.*?)\$\$", re.DOTALL)
_CLOSING_FORMULA = re.compile(r"(?:\\[(\[]((?:[^\\]|\\(?![()\[\]]))++)\\[)\]]|\$([^$]++)\$)[ .]*+\Z")
# It goes through the options in turn, or is only the "A:" of a transcript.
_PICKS_NONE = re.compile(r"\n\W{0,3}[A-Ja-j][.):] | \(?[B-J]\) .{1,80} \(?[C-J]\) |\AA:\Z")
_NAME = re.compile(r"[A-Z]\w++(?: [A-Z]\w++){0,3}(?=,|\.?\Z)")
# A remark in brackets, or a number that is denied.
_ASIDE = re.compile(r"(?<=\w) \((?=[^()]*[a-z]{3})[^()]*+\)|\bnot [-$]?[\d.,/]++")
_SPAN = re.compile(r"\b(?:after|over|across|during)(?: the| all)? \Z")
_SCENE = re.compile(r"\b(?:in|for|on|of|from|with|to)(?: [a-z]++)? \Z")
_DISOWNED = re.compile(r"\bbut\b.{0,30}\b(?:wrong|incorrect)\b")
_TAG = re.compile(r"</?[a-z_]{3,}+>")
_BOLD = re.compile(r"\*\*([^*]++)\*\*")
_AFTERTHOUGHT = re.compile(
    r"\W*+(?:(?:to |let me |let's |we can )?(?:double[- ])?(?:check|verif)"
    r"|confidence|note\b|\d{1,2}\W*+\Z)",
    re.IGNORECASE,
)


def sentences(text: str) -> list[str]:
    """Those that say something. An exclamation mark that ends one is dropped: it is no factorial."""
    flat = _DISPLAYED.sub(lambda shown: " ".join(shown[0].split()), _TAG.sub("\n", text))
    found = (sentence.rstrip("!") for sentence in _SENTENCE_END.split(flat.strip()))
    return [sentence for sentence in found if re.search(r"\w", sentence.replace("boxed", ""))]


def marked_answer(text: str, is_cut_off: bool) -> Answer | None:
    """What is in boxes, else in `<answer>` tags, else after `####`."""
    if boxes := find_boxes(text):
        retraction = None if is_cut_off else _RETRACTION.search(text, boxes[-1].end)
        corrected = stated_answer(text[retraction.start() :]) if retraction else None
        return corrected or _in_parts(text, boxes) or read_value(boxes[-1].contents)
    # Models often leave the element open, or misspell its end.
    elements = (part.partition("</") for part in reversed(text.split("<answer>")[1:]))
    for contents, closing, _ in elements:
        if (closing or not is_cut_off) and not is_placeholder(contents):
            return _in_tags(contents.strip())
    _, hashes, tail = text.rpartition("####")
    line, line_break, rest = tail.lstrip().partition("\n")
    if not hashes or is_placeholder(line) or (is_cut_off and not line_break):
        return None
    answer = read_value(line[:_MAX_STATEMENT_LENGTH])
    is_heading = rest.strip() and answer and (answer.kind != "number" or re.search("[A-Za-z]", line))
    return None if is_heading else answer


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
        statement, *more = sentences(text[link.end() : link.end() + _MAX_STATEMENT_LENGTH]) or [""]
        # "Answer:" also heads a whole solution.
        is_heading = more and not re.search("[a-z]", link[0]) and _STARTS_WORKING.match(statement)
        if is_heading or is_placeholder(statement) or statement.endswith(":") or _DISOWNED.search(statement):
            continue
        answer = read_value(statement, writes_decimal_commas(before + word[0]))
        if answer and (answer.kind != "text" or (_is_short(answer.text) and not _NO_ANSWER.match(statement))):
            return answer
    last_line = _LAST_LINE_OF_GSM8K.search(text[-50:])
    return read_value(last_line[1]) if last_line else None


def bare_answer(text: str) -> Answer | None:
    """A reply that is only a value, or that opens with a choice, or with yes or no."""
    text = text.strip()
    first, *others = sentences(text[:_MAX_STATEMENT_LENGTH]) or [text[:_MAX_STATEMENT_LENGTH]]
    if verdict := match_verdict(as_words(tidy(first))):
        return None if verdict.kind == "choice" and _PICKS_NONE.search(text) else verdict
    answer = None if others or len(text) > _MAX_STATEMENT_LENGTH else read_value(first)
    if not answer:
        return None
    if answer.kind == "text":
        return answer if _is_short(text) and not text.endswith(":") else None
    # A sentence that holds an amount is for `concluding_answer` to judge.
    return answer if not re.match(r"\W*+[^\W\d]++\W++[^\W\d]{2}", text) or answer.kind != "number" else None


def echoed_answer(text: str, question: Question) -> Answer | None:
    """The Paris of "The capital of France is Paris", where the question has the other words."""
    first, *others = sentences(text[:_MAX_STATEMENT_LENGTH]) or [""]
    sides = re.split(r" (?:is|was|are|were) ", first, maxsplit=1)
    for echo, rest in (sides, sides[::-1]) if len(sides) == 2 else ():
        if not set(normal_text(echo).split()) <= question.words:
            continue
        if question.wants_name and (name := _NAME.match(rest)):
            return read_value(name[0])
        if not others and _is_short(rest):
            return read_value(rest)
    return None


def closing_sentences(text: str, count: int) -> list[str]:
    """The last few, latest first, less any check that follows the result."""
    found = sentences(text[-count * _MAX_STATEMENT_LENGTH :])
    return [sentence for sentence in reversed(found) if not _AFTERTHOUGHT.match(sentence)][:count] or found[
        :1
    ]


def concluding_answer(sentence: str, or_any_number: bool, given: Container[Fraction] = ()) -> Answer | None:
    """The formula that a sentence ends on, else its number in bold, else its last amount.

    Args:
        given: The question's own numbers. In "72 clips in the 2 months", they only set the scene.
    """
    if formula := _CLOSING_FORMULA.search(sentence):
        answer = read_value((formula[1] or formula[2]).rpartition("=")[2])
        if answer and answer.kind in ("number", "expression"):
            return answer
    for part in (*_BOLD.findall(sentence)[-1:], sentence):
        words = in_english_digits(as_words(tidy(part)), writes_decimal_commas(sentence))
        words = _ASIDE.sub("", words)
        found = list(amounts(words)) or list(find_quantities(words) if or_any_number else ())
        while len(found) > 1 and "=" not in (between := words[found[-2].end : found[-1].start]):
            if not (_SPAN.search(between) or (found[-1].value in given and _SCENE.search(between))):
                break
            found.pop()
        if found:
            return as_number(found[-1])
    return None


def _is_short(text: str) -> bool:
    return len(text.split()) <= _MAX_SHORT_WORDS and len(re.findall("[ぁ-鿿]", text)) <= _MAX_SHORT_IDEOGRAPHS


def _in_tags(contents: str) -> Answer | None:
    """Tags may hold a value, a box that was never closed, or a whole paragraph."""
    _, unclosed_box, boxed = contents.rpartition("\\boxed{")
    if unclosed_box and not is_placeholder(boxed):
        boxed = boxed.lstrip("}").rstrip(">")
        return read_value(boxed + "}" * (boxed.count("{") - boxed.count("}")))
    answer = stated_answer(contents) or read_value(contents)
    if answer and answer.kind == "text" and not _is_short(answer.text):
        return concluding_answer((closing_sentences(contents, 1) or [""])[0], False) or answer
    return answer


def _in_parts(text: str, boxes: Sequence[Box]) -> Answer | None:
    """Boxes for parts (a) and (b), or side by side, are one answer. Otherwise a later corrects an earlier."""
    if len(boxes) == 1:
        return None
    boxes = boxes[-_MAX_STATEMENTS:]
    gaps = [
        text[start : box.start] for start, box in zip([0, *(box.end for box in boxes)], boxes, strict=False)
    ]
    labels = [("".join(found[-1]).lower() if (found := _PART_LABEL.findall(gap)) else "") for gap in gaps]
    labelled = {label: box.contents for label, box in zip(labels, boxes, strict=True) if label}
    contents, is_ordered = [labelled[label] for label in sorted(labelled)], True
    if len(labelled) < 2:
        contents, is_ordered = [boxes[-1].contents], False
        for gap, earlier in zip(gaps[:0:-1], boxes[-2::-1], strict=True):
            if not (between := _BETWEEN_PARTS.fullmatch(gap)) or not re.search(r"[,;=]|and|or", gap):
                break
            contents.insert(0, earlier.contents)
            is_ordered = is_ordered or bool(between["variable"] and " or " not in gap)
    parts = [part for part in map(read_value, contents) if part]
    keys = [(part.kind, part.value) for part in parts]
    if len(parts) < 2 or (not is_ordered and len(set(keys)) < 2):
        return None
    if not is_ordered and all(part.kind in ("number", "expression") for part in parts):
        return read_value(", ".join(part.text for part in parts))
    shown = "; ".join(part.text for part in parts)
    return Answer(shown, "parts", tuple(keys) if is_ordered else frozenset(keys))
