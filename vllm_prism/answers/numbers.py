"""Numbers in tidied text, read exactly."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from vllm_prism.answers.units import find_direction, match_unit

# Longer digits, or a larger exponent, would take too long to write out.
_MAX_DIGITS = 1000

_SCALES: dict[str, int | Fraction] = {
    **{"hundred": 100, "thousand": 10**3, "lakh": 10**5, "crore": 10**7, "trillion": 10**12},
    **dict.fromkeys(("million", "millionen", "millones", "millón", "milhões", "milioni", "mio"), 10**6),
    **dict.fromkeys(("billion", "bn", "milliard", "milliarde", "milliarden"), 10**9),
    **{"tenth": Fraction(1, 10), "hundredth": Fraction(1, 100), "thousandth": Fraction(1, 1000)},
}
_GROUPED = r"[1-9]\d{0,2}(?:(?:,\d{3}(?!\d))++|(?:[ ']\d{3}(?!\d))++)|[1-9]\d?(?:,\d\d){1,6},\d{3}(?!\d)"
_DECIMAL = rf"(?:(?:{_GROUPED}|\d++)(?:\.\d++)?|\.\d++)"
_POWER_OF_TEN = r"10 ?(?:\^|\*\*) ?(?:\{ ?[-+]?\d++ ?\}|\([-+]?\d++\)|[-+]?\d++)"
_NUMBER = (
    r"(?P<currency>[$€£¥₹] ?)?(?P<sign>[-+] ?|negative |minus )?(?P<late_currency>[$€£¥₹] ?)?(?P<digits>"
    r"(?:(?P<whole>\d++)(?: and | ?(?=\\frac)| )(?=\d++/\d|\\frac))?"
    rf"(?:\\frac ?(?P<over>\{{-?{_DECIMAL}\}}|\d) ?(?P<under>\{{-?{_DECIMAL}\}}|\d)"
    rf"|(?P<power>{_POWER_OF_TEN})"
    rf"|(?P<top>{_DECIMAL})(?:[eE](?P<exponent>[-+]?\d++)| ?/ ?(?P<bottom>{_DECIMAL})"
    rf"| ?(?:[x×*·]|\\times|\\cdot) ?(?P<factor>{_POWER_OF_TEN}))?)"
    rf"(?:(?P<ordinal>st|nd|rd|th)\b| (?P<scale>(?ai:{'|'.join(_SCALES)}))s?\b)?)"
)
_NUMBER_AT = re.compile(_NUMBER)
# The look-behinds skip the digits of "H2O" and "cm^2", and read "16-3" and "16 - 3" as subtractions.
_NUMBER_IN_PROSE = re.compile(
    rf"(?=[-+$€£¥₹.\\\dn])(?<![0-9A-Za-z_^])(?<!\^\{{)(?!(?<=[)}}%-])-|- )(?!(?<=\.)\.){_NUMBER}"
)

_FUNCTION_WORD = re.compile(
    r"(?i)\b(?:ist|sind|und|antwort|ergebnis|est|sont|réponse|es|son|respuesta|resultado|é|è|het|dus)\b|[а-я]"
)
_DOTTED_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:\.\d{3}(?!\d))++(?:,\d++)?")
_COMMA_DECIMAL = re.compile(r"(?<![\d,])(?:0,\d++|\d++,(?!\d{3}(?!\d))\d++)(?![,.]\d)")

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
).split()
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
_SPELT = re.compile(
    rf"(?:({'|'.join(_TENS)})(?:[- ]({'|'.join(_SMALL[1:10])}))?|({'|'.join(_SMALL)}))\b(?!-)",
    re.IGNORECASE | re.ASCII,
)
_IDEOGRAPHIC_DIGITS = str.maketrans("零一二两三四五六七八九", "01223456789")
_IDEOGRAPHIC_SCALES = {"亿": 10**8, "億": 10**8, "万": 10**4, "萬": 10**4, "千": 1000, "百": 100, "十": 10}
_SCALED = re.compile(
    r"(?<![\d.])(?:(?:\d{1,12}(?:\.\d{1,6})?|(?=十))[亿億万萬千百十]{1,2}(?![米克])){1,8}\d{0,4}"
)


class Quantity(NamedTuple):
    """A number and its unit, and where they lie in a text."""

    value: Fraction
    spelling: str
    unit: str
    is_unit_known: bool
    qualifier: str
    start: int
    end: int


def match_quantity(text: str) -> Quantity | None:
    """The quantity that a text starts with."""
    number = _NUMBER_AT.match(text)
    return _quantity(number) if number else None


def find_quantities(text: str) -> Iterator[Quantity]:
    return filter(None, map(_quantity, _NUMBER_IN_PROSE.finditer(text)))


def writes_decimal_commas(text: str) -> bool:
    """Whether a text is in a European language in which 2,5 is two and a half, and 1.000 a thousand."""
    return _FUNCTION_WORD.search(text) is not None


def in_english_digits(text: str, has_decimal_commas: bool) -> str:
    """With other notations for numbers rewritten, where they can be read in only one way."""

    def without_dots(number: re.Match[str]) -> str:
        is_clear = has_decimal_commas or "," in number[0] or number[0].count(".") > 1
        return number[0].replace(".", "").replace(",", ".") if is_clear else number[0]

    def with_point(number: re.Match[str]) -> str:
        unit = match_unit(number.string, number.end())
        return number[0].replace(",", ".") if has_decimal_commas or (unit and unit.is_known) else number[0]

    if not text.isascii():
        text = _SCALED.sub(lambda number: _decimal(_scaled_value(number[0])), text)
    return _COMMA_DECIMAL.sub(with_point, _DOTTED_THOUSANDS.sub(without_dots, text))


def with_opening_digits(text: str) -> str:
    """With a number that is spelt out at its start in digits. Further on, "one" is seldom a number."""
    if spelt := _SPELT.match(text):
        tens, ones, small = (word and word.lower() for word in spelt.groups())
        value = _SMALL.index(small or ones or "zero") + (10 * _TENS.index(tens) + 20 if tens else 0)
        return f"{value}{text[spelt.end() :]}"
    return (
        text.translate(_IDEOGRAPHIC_DIGITS)
        if re.fullmatch("[零一二两三四五六七八九十百千万亿]+[个元]?", text)
        else text
    )


def _scaled_value(digits: str) -> Fraction:
    for character, scale in _IDEOGRAPHIC_SCALES.items():
        many, found, rest = digits.partition(character)
        if found:
            return (_scaled_value(many) or 1) * scale + _scaled_value(rest)
    return Fraction(digits) if re.fullmatch(r"\d+(\.\d+)?", digits) else Fraction(0)


def _decimal(value: Fraction) -> str:
    return str(value) if value.denominator == 1 else str(float(value))


def _quantity(number: re.Match[str]) -> Quantity | None:
    value = _magnitude(number) if len(number[0]) <= _MAX_DIGITS else None
    if value is None:
        return None
    spelling = number["digits"]
    if spelling == number["top"]:
        whole, _, decimals = _bare(spelling).partition(".")
        spelling = f"{whole.lstrip('0') or 0}.{decimals}".rstrip("0").rstrip(".")
    if number["sign"] and number["sign"][0] != "+" and value:
        value, spelling = -value, f"-{spelling}"
    unit = match_unit(number.string, number.end())
    end = unit.end if unit else number.end()
    name, is_known = (unit.name, unit.is_known) if unit else ("", True)
    qualifier = find_direction(number.string, number.end()) or (unit.adjective if unit else "")
    if currency := number["currency"] or number["late_currency"]:
        name, is_known = currency.strip(), True
    return Quantity(value, spelling, name, is_known, qualifier, number.start(), end)


def _magnitude(number: re.Match[str]) -> Fraction | None:
    power = number["power"] or number["factor"]
    exponent = int(power[2:].lstrip(" ^*{(").rstrip(" })") if power else number["exponent"] or 0)
    bottom = number["bottom"] or number["under"]
    value = Fraction(_bare(number["top"] or number["over"] or "1"))
    if abs(exponent) > _MAX_DIGITS or (bottom and not Fraction(_bare(bottom))):
        return None
    if exponent:
        value *= Fraction(10) ** exponent
    if bottom:
        value = value / Fraction(_bare(bottom)) + int(number["whole"] or 0)
    return value * _SCALES[number["scale"].casefold()] if number["scale"] else value


def _bare(digits: str) -> str:
    return re.sub(r"[{}, ']", "", digits)
