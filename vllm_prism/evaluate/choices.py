"""Multiple choice: a row's options, and which of them its answer names."""

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from vllm_prism.inputs.conversations import BadRow, parsed
from vllm_prism.inputs.rows import is_filled

# The vote reads no later letter.
LETTERS = "ABCDEFGHIJ"
_ASK_FOR_LETTER = 'Work through it step by step, then end with "The answer is" and the letter.'


class Options(NamedTuple):
    """`labels` are what the file calls them."""

    texts: list[str]
    labels: Sequence[str] = LETTERS

    def after(self, question: str) -> str:
        listed = "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, self.texts, strict=False))
        return f"{question.strip()}\n\n{listed}\n\n{_ASK_FOR_LETTER}"


_NAMES: dict[str, Callable[[Options], Sequence[object]]] = {
    "letter": lambda options: options.labels,
    "text": lambda options: options.texts,
    "index-from-0": lambda options: range(len(options.texts)),
    "index-from-1": lambda options: range(1, len(options.texts) + 1),
}
ANSWER_FORMS = tuple(_NAMES)


def options_of(row: Mapping[str, Any]) -> Options | None:
    """From `choices` or `options`, or from a column for each letter. The row's names are in lower case."""
    for name in ("choices", "options"):
        if is_filled(row.get(name)):
            return _checked(_listed(parsed(row[name], name), name))
    for prefix in ("", "option_", "choice_"):
        texts = list(takewhile(is_filled, (row.get(prefix + letter) for letter in "abcdefghijk")))
        if len(texts) > 1:
            return _checked(Options(list(map(str, texts))))
    return None


def right_letters(rows: Sequence[tuple[str, Options, str]], form: str | None) -> list[str]:
    """The letter that each answer names. A file's answers all have one form, which only all of them can tell.

    Args:
        rows: The place, options and answer of each.
    """
    readings = {
        own: [_letter(options, answer, own) for _, options, answer in rows]
        for own in ([form] if form else ANSWER_FORMS)
    }
    whole = {own: letters for own, letters in readings.items() if all(letters)}
    if not whole:
        likeliest = min(readings, key=lambda own: readings[own].count(""))
        place, options, answer = rows[readings[likeliest].index("")]
        raise ValueError(
            f"{place}: the answer {answer!r:.80} is not the {likeliest} of an option, {options.texts!r:.200}"
        )
    for (place, _, answer), letters in zip(rows, zip(*whole.values(), strict=True), strict=True):
        if len(set(letters)) > 1:
            flags = " or ".join(
                f"--answer-is {own} ({letter})" for own, letter in zip(whole, letters, strict=True)
            )
            raise ValueError(
                f"{place}: the answer {answer!r:.80} could name more than one option; pass {flags}"
            )
    return next(iter(whole.values()))


def _listed(cell: Any, name: str) -> Options:
    match cell:
        case {"text": list(texts), "label": list(labels)}:  # As in ARC and CommonsenseQA.
            return Options(list(map(str, texts)), list(map(str, labels)))
        case dict():
            filled = {label: str(text) for label, text in cell.items() if text is not None}
            return Options(list(filled.values()), list(filled))
        case list() if not any(isinstance(text, dict | list | None) for text in cell):
            return Options(list(map(str, cell)))
    raise BadRow(f"{name} must be a list of texts, or an object from letter to text")


def _checked(options: Options) -> Options:
    if not 2 <= len(options.texts) <= len(LETTERS):
        raise BadRow(f"a question takes from 2 to {len(LETTERS)} options, not {len(options.texts)}")
    return options


def _letter(options: Options, answer: str, form: str) -> str:
    """Empty if the answer names no option in this form."""
    names = [str(name).strip().casefold() for name in _NAMES[form](options)][: len(options.texts)]
    name = answer.strip().casefold().strip("()." if form == "letter" else "")
    return LETTERS[names.index(name)] if name in names else ""
