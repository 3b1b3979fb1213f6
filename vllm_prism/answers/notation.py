"""One spelling for what can be typeset in many ways."""

import re
import unicodedata

_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿ]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_FOREIGN_DIGIT = re.compile(r"(?![0-9])\d")
_LOOK_ALIKES = str.maketrans({"−": "-", "–": "-", "‑": "-", "⁄": "/", "’": "'", "٫": ".", "٬": ","})

_MATH_DELIMITERS = re.compile(r"(?<!\\)\$\$?((?:[^$\\]|\\.)++)\$\$?(?!\d)")
_THIN_COMMA = re.compile(r"(?:\{,\}|,\\[,!])(?=\d{3}(?!\d))")
_DEGREES = re.compile(r"\^ ?(?:\{ ?\\circ ?\}|\\circ)|\\degrees?")
# A matrix's row break comes first, so that its second backslash starts no command.
_COMMAND = re.compile(r"\\\\|\\(?:left|right|displaystyle|q?quad|[dt]frac)(?![a-zA-Z])|\\[,;:! ()\[\]$%]|~")
_SPELLINGS = {
    **dict.fromkeys((r"\,", r"\;", r"\:", "\\ ", r"\quad", r"\qquad", "~"), " "),
    **{"\\\\": "\\\\", r"\$": "$", r"\%": "%", r"\dfrac": r"\frac", r"\tfrac": r"\frac"},
}
_EMPHASIS = re.compile(r"`|(?<![\w)}*])\*{1,3}+(?=\S)|(?<=[^\s*])\*{1,3}+(?![\w(*{\\-]| [\d(\\])", re.ASCII)
_TEXT_COMMAND = r"\\(?:text(?:bf|it|rm)?|math(?:rm|bf)|mbox) ?"
_WRAPPED = re.compile(r"(?:\\boxed ?|\\mathbf ?)?\{((?:[^{}]|\{[^{}]*+\})*+)\}")
_TEXT = re.compile(rf"{_TEXT_COMMAND}\{{((?:[^{{}}]|\{{[^{{}}]*+\}})*+)\}}")

_FUNCTIONS = r"sqrt|exp|sinh?|cosh?|tanh?|cot|sec|csc|arcsin|arccos|arctan|log|ln|pi"
_BARE_FUNCTION = re.compile(rf"(?<![\\a-zA-Z])({_FUNCTIONS})(?![a-zA-Z])")
_BRACKETED = re.compile(r"(\\sqrt|\^) ?(?:\(((?:[^()]|\([^()]*+\))*+)\)|(-?\d++(?:\.\d++)?))")
_OPERATORS = str.maketrans(
    {"π": r"\pi ", "√": r"\sqrt ", "∞": r"\infty ", "×": r"\times ", "·": r"\cdot ", "÷": "/", "$": ""}
    | {"≤": r"\le ", "≥": r"\ge ", "±": r"\pm ", "∪": r"\cup ", "θ": r"\theta "}
)
_WORD = re.compile(
    rf"(?<![\\a-zA-Z])(?<!begin\{{)(?<!end\{{)(?!(?:{_FUNCTIONS})(?![a-z]))"
    r"(?:[a-zA-Z]{3}|(?:is|to|of|in|at|so|we) )"
)
_OTHER_SCRIPT = re.compile(r"[^\W\d_a-zA-Zα-ωΑ-Ω]")


def tidy(text: str) -> str:
    """Drop what is only layout, in Unicode, Markdown or LaTeX."""
    if not text.isascii():
        text = _SUPERSCRIPTS.sub(lambda power: f"^{{{power[0]}}}", text)
        text = _VULGAR_FRACTION.sub(lambda fraction: f" {fraction[0]}", text)
        text = unicodedata.normalize("NFKC", text.replace("º", "°")).translate(_LOOK_ALIKES)
        text = _FOREIGN_DIGIT.sub(lambda digit: str(int(digit[0])), text)
    if "$" in text:
        text = _MATH_DELIMITERS.sub(r"\1", text)
    if "\\" in text or "{" in text:
        text = _DEGREES.sub("°", _THIN_COMMA.sub(",", text).replace("{,}", "."))
        text = re.sub(r"\\mathrm\{([ei])\}", r" \1", text)
        text = _COMMAND.sub(lambda command: _SPELLINGS.get(command[0], ""), text)
    text = " ".join(_EMPHASIS.sub("", text).split()).rstrip(".,。 ")
    for _ in range(3):
        if wrapped := _WRAPPED.fullmatch(text):
            text = wrapped[1].strip().rstrip("., ")
    return text


def as_words(tidied: str) -> str:
    r"""With the contents of each `\text{...}` in its place."""
    if "\\" not in tidied:
        return tidied
    return " ".join(_TEXT.sub(r" \1", tidied).split()).rstrip("., ")


def has_words(tidied: str) -> bool:
    return bool(_WORD.search(tidied) or _OTHER_SCRIPT.search(tidied))


def as_latex(tidied: str) -> str:
    """Maths as it is typed in plain text, such as `sqrt(x**2 + pi)`, in LaTeX."""
    latex = _BARE_FUNCTION.sub(r"\\\1", tidied.translate(_OPERATORS).replace("**", "^").replace("%", r"\%"))
    return _BRACKETED.sub(lambda match: f"{match[1]}{{{match[2] or match[3]}}}", latex).replace("°", "")


def normal_text(text: str) -> str:
    """Text without its case, spacing, leading article and the punctuation around its words."""
    words = unicodedata.normalize("NFKC", text).casefold().split()
    words = [bare for word in words if (bare := word.lstrip("\"'“«「*_`(").rstrip("\"'”»」*_`).,;:!?。"))]
    return " ".join(words[1:] if len(words) > 1 and words[0] in ("a", "an", "the") else words)
