"""Find the answer in a candidate's text. Every pattern here runs in linear time, whatever the text."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

TASKS = ("math", "code", "text")
_MAX_NUMBER_LENGTH = 1000

_BOX_TOKEN = re.compile(r"\\{1,2}boxed\s*+\{|\\.|[{}]", re.DOTALL)
_FILLER = re.compile(r"(?:[\s{}$~]|\\(?:boxed|text|q?quad|[,;:! ]))*+")
_LAYOUT = re.compile(
    r"\\\\|\\(?:left|right|displaystyle|q?quad)(?![a-zA-Z])|\\[,;:!()\[\]$]|[$€£¥₹`]|\A\*\*|\*\*(?=\.?\Z)"
)
_WRAPPED = re.compile(r"(?:\\(?:boxed|text|textbf|mathrm|mathbf|mbox) ?)?\{((?:[^{}]|\{[^{}]*+\})*+)\}")

_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3}(?!\d))++|\d++)(?:\.\d++)?|\.\d++)"
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMBER = (
    rf"(?P<sign>[-+]?)(?:(?P<top>{_DECIMAL})(?P<exponent>[eE][-+]?\d++)?(?: ?/ ?(?P<bottom>{_DECIMAL}))?"
    rf"|\\[dt]?frac ?(?P<over>\{{-?{_DECIMAL}\}}|\d) ?(?P<under>\{{-?{_DECIMAL}\}}|\d))"
    rf"(?: (?P<scale>{'|'.join(_SCALES)})\b)?"
)
_UNIT = (
    r" ?(?:\\?%|°[CF]?|\^\{?\\circ\}?)"
    r"| (?!(?:and|sin|cos|tan|cot|sec|csc|log|sqrt|squared|cubed|factorial|hundred|dozen)\b)"
    r"(?:[A-Za-z]{3,}+|[cmk]m|[km]g|m[lL]|ft|in|lb|oz|hr|sq)(?:[ /][A-Za-z]++){0,3}(?:\^\{?[23]\}?)?"
)
_UNIT_TEXT = re.compile(r" ?\\(?:text|mathrm|mbox)\{ ?([A-Za-z][A-Za-z /]*+)\}")
_QUANTITY = re.compile(rf"(?P<number>{_NUMBER})(?:{_UNIT}| [mgsL])?", re.ASCII)
# The look-behind skips the digits of "H2O" and "cm^2", and reads "16-3" as a subtraction.
_NUMBER_IN_PROSE = re.compile(rf"(?<![\w^])(?<!\^\{{)(?!(?<=[)}}%-])-)(?!(?<=\.)\.){_NUMBER}", re.ASCII)
_INLINE_MATH = re.compile(r"\\[(\[]((?:[^\\]|\\(?![()\[\]]))++)\\[)\]]|\$([^$\n]++)\$")
_CURRENCY = re.compile(r"\\?[$€£¥₹]|\\!")

_WORD = re.compile(r"(?<![\\{a-zA-Z])(?!sqrt|sin|cos|tan|log)[a-zA-Z]{3,}")
_LEAD_IN = re.compile(r"\A(?:the )?(?:final |correct )?answer(?: is\b:?|:) ?", re.IGNORECASE)
_STATED_NUMBER = re.compile(r"\banswer(?: is:?|:)[\s*$\\(]{0,8}-?\.?\d", re.IGNORECASE)
_ARITHMETIC = re.compile(r"[\d)}a-z] ?= ?[-\\$]{0,3}\d")
_CONCLUSION = re.compile(r"\b(?:answer|result|total|therefore|thus|hence|equals)\b|^(?:so\b|A:)", re.I)
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s|\n")
_NUMBERED_NAME = re.compile(r"\b(?!(?:About|Answer|It|Only|So|Total)\b)[A-Z][A-Za-z]++[ -]\d++")

_FENCE = re.compile(r"```([\w+#-]*+)[ \t\r]*+(?:\n|\Z)|^```", re.MULTILINE)
_DEFINITION = re.compile(
    r"^(?:(?:async )?def \w++ ?\(|class \w++[(:]|from [\w.]++ import |import [\w.]++(?: as \w++)?\r?$)", re.M
)


def box_end(text: str) -> int | None:
    """The index just past the closing brace of the first non-empty `\\boxed{...}`."""
    spans = _box_spans(text)
    return spans[0][1] + 1 if spans else None


def extract_answer(text: str, task: str) -> str | None:
    """The answer that `text` gives to a "math", "code" or "text" task, if it gives one."""
    if task not in TASKS:
        raise ValueError(f"task must be one of {', '.join(TASKS)}, not {task!r}")
    if task == "code":
        return _code(text)
    if boxes := _boxes(text):
        return boxes[-1]
    if task == "text":
        answer = _LEAD_IN.sub("", (_tagged(text) or text).strip())
        return answer if normal_text(answer) else None
    marked = _tagged(text) or _after_hashes(text)
    return (marked and _marked_answer(marked)) or _last_number(text)


def boxed_parts(text: str) -> list[str]:
    """The boxes of an answer in several parts, without a closing summary that repeats them."""
    parts = _boxes(_tagged(text) or "") or _boxes(text)
    half = len(parts) // 2
    return parts[:half] if parts[:half] == parts[half:] else parts


def detect_task(texts: Sequence[str], prefix: str = "") -> str:
    """What the candidates look like. One marked answer or program outweighs any amount of prose."""
    if not _DEFINITION.search(_split_fences(prefix)[0]) and prefix.count("```") % 2 == 0:
        prefix = ""
    looks = Counter(_look(prefix + text) for text in texts if text.strip())
    if looks["code"] > looks["marked"] + looks["number"]:
        return "code"
    return "math" if looks["marked"] or looks["number"] >= max(looks["prose"], 1) else "text"


def number_value(answer: str) -> Fraction | None:
    """The exact value of a tidied answer that is one number, unless that is too large to write out."""
    match = _QUANTITY.fullmatch(answer) if len(answer) <= _MAX_NUMBER_LENGTH else None
    if not match or abs(int((match["exponent"] or "e0")[1:])) > _MAX_NUMBER_LENGTH:
        return None
    top = (match["top"] or match["over"]) + (match["exponent"] or "")
    bottom = match["bottom"] or match["under"] or "1"
    numerator, denominator = (Fraction(part.strip("{}").replace(",", "")) for part in (top, bottom))
    if not denominator:
        return None
    return numerator / denominator * _SCALES.get(match["scale"], 1) * (-1 if match["sign"] == "-" else 1)


def tidy_math(answer: str) -> str:
    """Drop what is only layout. A number also loses its unit, separators and idle zeros."""
    answer = answer.strip().replace("\N{MINUS SIGN}", "-").replace("{,}", ",")
    answer = answer.replace("\\ \\text", " \\text")
    answer = _LAYOUT.sub(lambda match: match[0] if match[0] == "\\\\" else "", answer)
    answer = " ".join(answer.split()).rstrip("., ")
    for _ in range(3):
        if wrapped := _WRAPPED.fullmatch(answer):
            answer = wrapped[1].strip().rstrip("., ")
    match = _QUANTITY.fullmatch(_UNIT_TEXT.sub(lambda unit: f" {unit[1].strip()}", answer))
    if not match:
        return answer
    if match["number"] != match["sign"] + (match["top"] or ""):
        return match["number"]
    whole, _, decimals = match["top"].replace(",", "").partition(".")
    digits = f"{whole.lstrip('0') or 0}.{decimals}".rstrip("0").rstrip(".")
    return f"-{digits}" if match["sign"] == "-" and digits != "0" else digits


def normal_text(text: str) -> str:
    """Text without its case, spacing, leading article and the punctuation around its words."""
    words = unicodedata.normalize("NFKC", text).casefold().split()
    words = [bare for word in words if (bare := word.lstrip("\"'“*_`(").rstrip("\"'”*_`).,;:!?。"))]
    return " ".join(words[1:] if len(words) > 1 and words[0] in ("a", "an", "the") else words)


def _box_spans(text: str) -> list[tuple[int, int]]:
    """Where the contents of the outermost closed, non-empty boxes lie."""
    if "\\boxed" not in text:
        return []
    spans: list[tuple[int, int]] = []
    open_braces: list[int | None] = []
    for token in _BOX_TOKEN.finditer(text, text.index("\\boxed")):
        if token[0] == "{":
            open_braces.append(None)
        elif "boxed" in token[0]:
            open_braces.append(token.end())
        elif token[0] == "}" and open_braces and (start := open_braces.pop()) is not None:
            while spans and spans[-1][0] > start:
                spans.pop()
            spans.append((start, token.start()))
    return [span for span in spans if not _FILLER.fullmatch(text, *span)]


def _boxes(text: str) -> list[str]:
    return [answer for start, end in _box_spans(text) if (answer := tidy_math(text[start:end]))]


def _tagged(text: str) -> str | None:
    """The last non-empty `<answer>` element. Models often leave it open or misspell its end."""
    contents = (part.partition("</")[0].strip() for part in reversed(text.split("<answer>")[1:]))
    return next(filter(None, contents), None)


def _after_hashes(text: str) -> str | None:
    """What follows the last `####`, unless that is a Markdown heading over more text."""
    _, hashes, tail = text.rpartition("####")
    line, _, rest = tail.strip().partition("\n")
    return line if hashes and line and (not rest or _QUANTITY.fullmatch(tidy_math(line))) else None


def _marked_answer(marked: str) -> str | None:
    """Tags and hashes may hold a number, an expression, a name or a whole sentence."""
    _, unclosed_box, contents = marked.rpartition("\\boxed{")
    answer = tidy_math(contents.lstrip("}").rstrip(">") if unclosed_box else _LEAD_IN.sub("", marked))
    if _FILLER.fullmatch(answer):
        return None
    if _WORD.search(answer) and not _NUMBERED_NAME.fullmatch(answer):
        return _last_number(answer) or answer
    return answer


def _last_number(text: str) -> str | None:
    formulas = list(_INLINE_MATH.finditer(text))
    if formulas and not _NUMBER_IN_PROSE.search(text, formulas[-1].end()):
        value = (formulas[-1][1] or formulas[-1][2]).rpartition("=")[2]
        if "\\pi" in value or "\\sqrt" in value:  # One digit of an irrational number is not that number.
            return tidy_math(value)
    text = _CURRENCY.sub("", text).replace("\N{MINUS SIGN}", "-").replace("{,}", ",")
    numbers = [match[0] for match in _NUMBER_IN_PROSE.finditer(text)]
    return tidy_math(numbers[-1]) if numbers else None


def _split_fences(text: str) -> tuple[str, list[str]]:
    """The text outside Markdown fences, and each fenced block. The last may be left open."""
    pieces = _FENCE.split(text)[::2]
    return "\n".join(pieces[::2]), pieces[1::2]


def _code(text: str) -> str | None:
    """The first fenced block that defines something: later ones tend to be examples and tests."""
    tagged = (
        _tagged(text) if "</answer>" in text and not _DEFINITION.search(text.split("<answer>")[0]) else None
    )
    outside, blocks = _split_fences(text)
    fence = _FENCE.search(text)
    if fence and not fence[1]:
        before = text[: fence.start()]
        if before.startswith(("  ", "\t")) or _DEFINITION.search(before):
            blocks = [before]  # The prompt opened this fence.
    blocks = [block for block in blocks if block.strip()] or [tagged or outside]
    code = next(filter(_DEFINITION.search, blocks), blocks[0])
    return code.rstrip().lstrip("\r\n") or None


def _look(text: str) -> str:
    outside, blocks = _split_fences(text)
    defines = _DEFINITION.search(text)
    if _box_spans(outside if defines else text):
        return "marked"
    if defines or any(map(str.strip, blocks)):
        return "code"
    if _tagged(text) or _after_hashes(text) or _STATED_NUMBER.search(text):
        return "marked"
    return "number" if _concludes_with_number(text.strip()) else "prose"


def _concludes_with_number(text: str) -> bool:
    """Tell a worked or stated result from prose that happens to mention a number."""
    *earlier, last = _SENTENCE_BREAK.split(text)
    if _ARITHMETIC.search(text):
        return True
    words = _NUMBERED_NAME.sub("name", last).split()
    if not _NUMBER_IN_PROSE.search(" ".join(words)):
        return False
    if _CONCLUSION.search(last) or len(words) == 1:
        return True
    if earlier:
        num_numbers = len(_NUMBER_IN_PROSE.findall(text))
        return num_numbers >= 3 and len(text.split()) <= 8 * num_numbers
    return len(words) <= 12 and any(map(_NUMBER_IN_PROSE.search, words[-4:]))
