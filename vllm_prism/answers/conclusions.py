"""A reply's sentences, and the number or formula that they conclude with."""

import re
from collections.abc import Container
from fractions import Fraction

from vllm_prism.answers.answer import Answer
from vllm_prism.answers.notation import as_words, tidy
from vllm_prism.answers.numbers import find_quantities, in_english_digits, writes_decimal_commas
from vllm_prism.answers.values import amounts, as_number, read_value

MAX_SENTENCE_LENGTH = 400
# A full stop after an initial, or a short title, ends no sentence.
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Dr|St|sq)\.)[*]*+\s++|\n\s*+|(?<=[。！？])")
_DISPLAYED = re.compile(r"\\\[(.*?)\\\]|\$\$(.*?)\$\$", re.DOTALL)
_TAG = re.compile(r"</?[a-z_]{3,}+>")
_AFTERTHOUGHT = re.compile(
    r"\W*+(?:(?:to |let me |let's |we can )?(?:double[- ])?(?:check|verif)"
    r"|confidence|note\b|\d{1,2}\W*+\Z)",
    re.IGNORECASE,
)
_CLOSING_FORMULA = re.compile(r"(?:\\[(\[]((?:[^\\]|\\(?![()\[\]]))++)\\[)\]]|\$([^$]++)\$)[ .]*+\Z")
_BOLD = re.compile(r"\*\*([^*]++)\*\*")
# A remark in brackets, or a number that is denied.
_ASIDE = re.compile(r"(?<=\w) \((?=[^()]*[a-z]{3})[^()]*+\)|\bnot [-$]?[\d.,/]++")
_SPAN = re.compile(r"\b(?:after|over|across|during)(?: the| all)? \Z")
_SCENE = re.compile(r"\b(?:in|for|on|of|from|with|to)(?: [a-z]++)? \Z")


def sentences(text: str) -> list[str]:
    """Those that say something. An exclamation mark that ends one is dropped: it is no factorial."""
    flat = _DISPLAYED.sub(lambda shown: " ".join(shown[0].split()), _TAG.sub("\n", text))
    found = (sentence.rstrip("!") for sentence in _SENTENCE_END.split(flat.strip()))
    return [sentence for sentence in found if re.search(r"\w", sentence.replace("boxed", ""))]


def closing_sentences(text: str, count: int) -> list[str]:
    """The last few, latest first, less any check that follows the result."""
    found = sentences(text[-count * MAX_SENTENCE_LENGTH :])
    results = [sentence for sentence in reversed(found) if not _AFTERTHOUGHT.match(sentence)]
    return results[:count] or found[:1]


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
