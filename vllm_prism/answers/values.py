"""Read the few words in which an answer is given: as a choice, yes or no, a time, a number or as text."""

import re
from collections.abc import Iterator
from fractions import Fraction

from vllm_prism.answers.answer import Answer
from vllm_prism.answers.choices import match_choice
from vllm_prism.answers.notation import as_latex, as_words, has_words, normal_text, tidy
from vllm_prism.answers.numbers import (
    Quantity,
    find_quantities,
    in_english_digits,
    match_quantity,
    with_opening_digits,
)
from vllm_prism.answers.times import match_time
from vllm_prism.answers.units import find_direction, match_unit

_MAX_EXPRESSION_LENGTH = 400

_YES = "yes|true|ja|oui|sí|sim|да|是的?|对|はい|예|네"
_NO = "no|false|nein|non|não|нет|不是|否|不|いいえ|아니요"
# "Yes, here it is" agrees to a request, and "No one" is no verdict.
_TRUTH = re.compile(
    rf"(?:(?P<yes>{_YES})|{_NO})(?:\Z|(?:[.,;:!。、—]| [-—(]| because)(?! ?(?:here|I can|of course)))",
    re.IGNORECASE,
)

_HEDGE = re.compile(
    r"(?:(?:approximately|approx\.|about|around|roughly|exactly|equal to|therefore|indeed|just|a total of"
    r"|etwa|environ|≈|\\approx|约)[ ,]*+)++",
    re.IGNORECASE,
)
_VARIABLE = re.compile(r"[A-Za-z](?:_\{?\w++\}?|\([^()]*+\))?|\\[a-z]++")
_HAS_VARIABLE = re.compile(r"(?<![\\a-zA-Z])(?!x \d)[a-zA-Z]{1,2}(?![a-zA-Z])|, |[<>]|\\[lgn]eq?\b")
# After a value, these start a remark on it. Anything else makes it part of a larger answer.
_REMARK = re.compile(
    r"\Z|。| ?\[\d++\]"
    r"|(?:[,;:]? ?\(|(?:[,;:.] ?| [-—] |—| )(?![\d\\(+*/=^<>-]))(?=[^()]{0,30}?[^\W\d_]{2})"
)
_MORE = re.compile(
    r",? (?:and|or|to|by|over|times|plus|minus|out of) (?:[-$]?\d|\\|a half|more|less|fewer)|,? [-$]?\d"
    r"| (?:sin|cos|tan|log|ln|sqrt|pi|squared|cubed|factorial)\b| [a-z]{1,2}(?:\Z|[^a-z ])"
)
_CLAUSE = re.compile(
    r",? (?:because|since)\b|, (?:which|as|but|not|so|the|an?|it|and it)\b|; | \(| - |—|です\Z"
)
_TRAILING_UNIT = re.compile(r" ?\\(?:text|mathrm|mbox)\{| (?=[A-Za-z]{2})")
# As algebra, "east" and "seat" would be one product, and 3-5 and 4-6 one difference.
_NO_ALGEBRA = re.compile(r"[^\W\d][\w .'-]*+(?<=\w\w)|\d++(?: ?[-:] ?\d++)++|\d++(?:[./]\d++){2,}")

_IN_A_BASE = re.compile(r"(\d{1,100})_\{?(\d++)\}?")
_NAMED = re.compile(r"(?:(?!About|Answer|It|Only|So|Total)\b[A-Z][A-Za-z]++[ -]|#)\Z")
_BEFORE_YEAR = re.compile(r"\b(?:in|since|by|until|from|year|of|around|\d\d?,) \Z", re.IGNORECASE)
_BOUND = re.compile(r"\b(?:than|least|most|over|under|above|below|not|between|up to)\b", re.IGNORECASE)


def read_value(statement: str, has_decimal_commas: bool = False) -> Answer | None:
    """The answer that a statement starts with, less any remark on it. None if it is blank."""
    tidied = tidy(statement)
    words = as_words(tidied)
    if answer := match_verdict(words):
        return answer
    if (time := match_time(words)) and _ends_value(words, time[1]):
        return Answer(words[: time[1]], "time", time[0], qualifier=find_direction(words, time[1]))

    variable, result = _without_working(tidied)
    words = in_english_digits(with_opening_digits(as_words(result)), has_decimal_commas)
    if (quantity := match_quantity(words)) and _ends_value(words, quantity.end):
        shown = f"{variable} = {quantity.spelling}" if variable else quantity.spelling
        qualifier = quantity.qualifier or ("" if "(" in variable else variable)
        return Answer(shown, "number", quantity.value, quantity.unit, qualifier)
    if based := _IN_A_BASE.fullmatch(words):
        return Answer(words, "number", Fraction(based[1]), qualifier=based[2])
    return _expression(f"{variable} = {result}" if variable else result) or _in_words(as_words(tidied))


def match_verdict(words: str) -> Answer | None:
    """The choice, or the yes or no, that tidied text starts with."""
    if truth := _TRUTH.match(words):
        return Answer(re.split(r"\W", words)[0], "truth", truth["yes"] is not None)
    return match_choice(words)


def as_text(text: str) -> Answer | None:
    normal = normal_text(text)
    return Answer(text.strip(), "text", normal) if normal else None


def as_number(quantity: Quantity) -> Answer:
    """In running prose, the words after a number are its unit only if they are known as one."""
    if not quantity.is_unit_known:
        return Answer(quantity.spelling, "number", quantity.value)
    return Answer(quantity.spelling, "number", quantity.value, quantity.unit, quantity.qualifier)


def amounts(words: str) -> Iterator[Quantity]:
    """The numbers in tidied prose, less those that name something: "Apollo 11", "Step 2", "in 1815"."""
    for quantity in find_quantities(words):
        before = words[max(0, quantity.start - 20) : quantity.start]
        is_bare = words[quantity.start].isdigit() and not (quantity.unit and quantity.is_unit_known)
        is_year = 100 <= quantity.value <= 2100 and _BEFORE_YEAR.search(before)
        if not (is_bare and (is_year or _NAMED.search(before))):
            yield quantity


def _ends_value(words: str, end: int) -> bool:
    return bool(_REMARK.match(words, end)) and not _MORE.match(words, end)


def _without_working(tidied: str) -> tuple[str, str]:
    """The variable and result of "x = 3 + 4 = 7". An equation such as "x + y = 7" is itself the result."""
    if hedge := _HEDGE.match(tidied):
        tidied = tidied[hedge.end() :]
    exact, *rounded = re.split(r" ?(?:≈|\\approx) ?", tidied, maxsplit=1)
    if rounded:
        tidied = f"{exact} = {rounded[0]}" if _VARIABLE.fullmatch(exact) else exact
    # A remark may hold working of its own: "72 (48 + 24 = 72)".
    *sides, result = (side.strip() for side in re.split(r"(?<![<>!])=(?![^()]{0,80}\))", tidied))
    variable = sides.pop(0) if sides and _VARIABLE.fullmatch(sides[0]) else ""
    if not result or any(_HAS_VARIABLE.search(side) for side in sides):
        return "", tidied
    return variable, result


def _expression(tidied: str) -> Answer | None:
    formula, unit = _CLAUSE.split(tidied)[0] if has_words(tidied) else tidied, ""
    for joint in _TRAILING_UNIT.finditer(formula[:_MAX_EXPRESSION_LENGTH]):
        tail = " " + as_words(formula[joint.start() :]).strip()
        found = match_unit(tail, 0)
        if found and found.end == len(tail) and re.search(r"[\d\\]", formula[: joint.start()]):
            formula, unit = formula[: joint.start()], found.name
            break
    is_word = formula.startswith(r"\text") or _NO_ALGEBRA.fullmatch(formula)
    if is_word and (" " not in formula or not re.search(r"\b(?:sin|cos|tan|log|ln)\b| - ", formula)):
        return None
    if has_words(formula) or len(formula) > _MAX_EXPRESSION_LENGTH or not re.search(r"\w|∞", formula):
        return None
    # A space matters between digits, and after a command.
    latex = re.sub(r"(\\[a-zA-Z]++ (?=[a-zA-Z])|\d (?=\d))| ", lambda gap: gap[1] or "", as_latex(formula))
    return Answer(formula, "expression", latex, unit)


def _in_words(words: str) -> Answer | None:
    """Text; or the one amount in a sentence such as "She makes 18 dollars"."""
    clause = _CLAUSE.split(words)[0] or words
    found = list(amounts(clause)) if len(clause) <= _MAX_EXPRESSION_LENGTH else []
    if len(found) == 1 and _ends_value(clause, found[0].end):
        before, after = clause[: found[0].start], clause[found[0].end :]
        if (
            re.search(r"[^\W\d]{2}", before)
            and not _BOUND.search(before)
            and not re.search(r"\d", before + after)
        ):
            return as_number(found[0])
    return as_text(re.sub(r"(?<=\d) ([-:]) (?=\d)", r"\1", clause))
