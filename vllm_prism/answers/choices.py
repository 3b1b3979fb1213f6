"""Multiple choice: the options that a question offers, and the one that a reply picks."""

import re
from collections.abc import Mapping

from vllm_prism.answers.answer import Answer
from vllm_prism.answers.notation import normal_text

_NAMING = r"(?i:option|choice|letter|answer|opción|la|选项)"
_LETTER = re.compile(
    rf"(?:{_NAMING} ?[(\[]?(?P<named>[A-Ja-j])(?![A-Za-z])[)\].:]?"
    r"|[(\[]{1,2} ?(?P<bracketed>[A-Ja-j]) ?[)\]]{1,2}[.:]?(?![(\w])"
    r"|(?P<closed>[A-Ja-j])\)"
    # "J. Smith" is a name.
    r"|(?P<bare>[A-J])(?:\Z|[:,] ?|\. (?![A-Z]\.)(?<![F-J]\. )| - | ?(?=\(.*[a-z\d])"
    r"| (?=because|since|is (?:the |correct|right))|(?=[ぁ-힣])))"
)
# "A and C" is another answer than "A".
_ANOTHER_LETTER = re.compile(r"[ ,]*+(?:(?:and|or|&|和) ?)?\(?[A-J]\)?(?:[,.]|\Z| (?:and|or|are)\b)")
_OPTION = re.compile(r"(?:^|(?<=\s))(?:\(([A-Ja-j])\)|([A-Ja-j])[.):])[ \t]")
_MENTION = re.compile(rf"{_NAMING} \(?([A-J])\b|(?<![\w)])\(?([A-J])(?:\)|(?<=[a-z,] .)\.?\Z)")
_DENIAL = re.compile(r"\b(?:not|incorrect|wrong|false|neither|ruled out|eliminated?)\b|n't", re.IGNORECASE)
_MAX_OPTION_LENGTH = 200


def choice(letter: str, label: str = "") -> Answer:
    return Answer(letter.upper(), "choice", letter.upper(), label=label)


def match_choice(words: str) -> Answer | None:
    """The letter that tidied text starts with, as in "B", "(b) Lisbon" or "Option B"."""
    letter = _LETTER.match(words)
    if not letter or _ANOTHER_LETTER.match(words, letter.end()):
        return None
    answer = choice(letter[str(letter.lastgroup)], words[letter.end() :].strip())
    if letter["named"] and answer.label[:1].islower() and _DENIAL.search(answer.label):
        return None
    # "C. elegans" may be a species, and so differ from "C. difficile".
    return answer._replace(qualifier=answer.label) if re.fullmatch(r"[A-J]\. [a-z]{4,}", words) else answer


def find_options(question: str) -> dict[str, str]:
    """The last list of options in a question, by letter."""
    run: list[re.Match[str]] = []
    last_run = run
    for marker in _OPTION.finditer(question):
        index = "abcdefghij".index((marker[1] or marker[2]).lower())
        if index == 0:
            run = []
        if index == len(run):
            run.append(marker)
        if len(run) > 1:
            last_run = run
    if len(last_run) < 2:
        return {}
    ends = [marker.start() for marker in last_run[1:]] + [len(question)]
    return {
        letter: question[marker.end() : end].partition("\n")[0].strip(" ,;\r")[:_MAX_OPTION_LENGTH]
        for letter, marker, end in zip("ABCDEFGHIJ", last_run, ends, strict=False)
    }


def mentioned_choice(sentence: str, options: Mapping[str, str]) -> Answer | None:
    """The one option that a sentence names, by its letter or else by its words, unless it denies it."""
    if _DENIAL.search(sentence):
        return None
    letters = {named or closed for named, closed in _MENTION.findall(sentence)}
    if not letters:
        words = f" {normal_text(sentence)} "
        letters = {letter for letter, option in options.items() if f" {normal_text(option)} " in words}
    return choice(*letters) if len(letters) == 1 else None
