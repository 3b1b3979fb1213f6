"""The unit after a number, in one spelling. Units are told apart, never converted."""

import re
from typing import NamedTuple

# Each unit's symbol, and its names. A name is matched in any case, and with a plural "s".
_NAMES = {
    "$": "dollar usd ドル 美元 dólar dólare",
    "€": "euro eur ユーロ 欧元",
    "£": "sterling",
    "¥": "yen yuan 円 元",
    "₹": "rupee",
    "¢": "cent",
    "%": "percent prozent",
    "°": "degree deg grad 度",
    "°C": "celsius centigrade",
    "°F": "fahrenheit",
    "rad": "radian",
    "nm": "nanometer nanometre",
    "mm": "millimeter millimetre 毫米",
    "cm": "centimeter centimetre 厘米",
    "m": "meter metre 米",
    "km": "kilometer kilometre 公里 千米",
    "in": "inch inche",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram 克",
    "kg": "kilogram kilo 千克 公斤",
    "lb": "pound lb",
    "oz": "ounce",
    "mL": "milliliter millilitre ml",
    "L": "liter litre",
    "gal": "gallon",
    "ms": "millisecond",
    "s": "second sec 秒",
    "min": "minute min 分钟",
    "h": "hour hr 小时 時間",
    "day": "day 天",
    "week": "week",
    "month": "month",
    "year": "year yr",
    "mi/h": "mph",
    "km/h": "kph",
    "N": "newton",
    "J": "joule",
    "W": "watt",
    "V": "volt",
    "A": "amp ampere",
    "K": "kelvin",
    "Ω": "ohm",
    "Hz": "hertz",
    "Pa": "pascal",
    "mol": "mole",
}
_BY_NAME = {name: symbol for symbol, names in _NAMES.items() for name in names.split()}
_BY_NAME |= {f"{name}s": symbol for name, symbol in _BY_NAME.items()}
_SYMBOL = re.compile(
    r"(?!pm)[pnμmcdkKMGT]?(?:[mgsLWJNVACFΩ]|Hz|Pa|eV|Wh|mol|cal)|[kKMGT]i?[Bb](?:ps)?|[KhM]|atm|in|ft|yd|mi|oz|gal|rad"
)
_POWERS = {"square": "^2", "sq": "^2", "cubic": "^3"}
# These end a unit.
_FUNCTION_WORDS = frozenset(
    (
        "a about after again all altogether an and apiece approximately are as at because before but by each "
        "every exactly for from here if in is it left less long more not now of old on or out over overall "
        "per plus minus remain remaining respectively since so than that the then there this times to "
        "together total until was were when where which while will with"
    ).split()
)
# These go on with an expression.
_OPERATIONS = frozenset("sin cos tan cot sec csc log ln exp sqrt pi squared cubed factorial mod".split())

_SIGN = re.compile(r" ?(%|[$€£¥₹¢]|° ?[CF]\b|°|\\Omega)")
_TERM = re.compile(r"( ?/ ?| per | ?· ?| ?)([A-Za-zÀ-ÿΩμ]++)(?:\^\{?(-?\d)\}?)?")
_IDEOGRAPHS = re.compile(rf" ?({'|'.join(name for name in _BY_NAME if name > 'ぁ')}|[ぁ-힣])[ぁ-힣]*+")
_DIRECTION = re.compile(
    r"%?(?: [^\W\d]++){0,2}? (increase|decrease|profit|loss|gain|above|below|older|younger|earlier|later"
    r"|higher|lower|faster|slower|(?:north|south)(?:east|west)?|east|west|(?:counter|anti)?clockwise"
    r"|BCE?|AD|CE|[ECMP][SD]T|UTC|GMT|CET)\b"
)
_MAX_TERMS = 4


class Unit(NamedTuple):
    """A unit, and where it ends in a text. A noun such as "apples" is one too, but it is not known."""

    name: str
    end: int
    is_known: bool = True
    adjective: str = ""


def match_unit(text: str, start: int) -> Unit | None:
    if sign := _SIGN.match(text, start):
        return Unit(sign[1].replace(" ", "").replace(r"\Omega", "Ω"), sign.end())
    if word := _IDEOGRAPHS.match(text, start):
        # Hiragana and Hangul after a number are grammar.
        name = "" if word[1] < "ァ" or word[1] >= "가" else _BY_NAME.get(word[1], word[1])
        return Unit(name, word.end(), word[1] in _BY_NAME)
    terms: list[re.Match[str]] = []
    while len(terms) < _MAX_TERMS and (term := _TERM.match(text, terms[-1].end() if terms else start)):
        is_inches = term[2] == "in" and (term[3] or term.end() == len(text))
        if term[2].lower() in _FUNCTION_WORDS and term[2] != "A" and not is_inches:
            break
        terms.append(term)
    # Next to a number, a letter is a variable.
    if not terms or terms[0][1].strip() or (not terms[0][1] and len(terms[0][2]) == 1):
        return None
    return _known(terms) or _noun(terms)


def find_direction(text: str, start: int) -> str:
    """A word just after a number that its opposite could replace, as "profit" or "BC"."""
    found = _DIRECTION.match(text, start)
    return found[1].lower() if found else ""


def _known(terms: list[re.Match[str]]) -> Unit | None:
    name = power = ""
    end = None
    for term in terms:
        joint, word, exponent = term.groups()
        if word.lower() in _POWERS:
            power = _POWERS[word.lower()]
            continue
        symbol = _BY_NAME.get(word.lower()) or (_SYMBOL.fullmatch(word) and word)
        if not symbol:
            break
        if name == "°" and symbol[-1] in "CF":
            name, symbol = "", f"°{symbol[-1]}"
        # Money "per day" is the same money.
        if name not in ("$", "€", "£", "¥", "₹"):
            divides = joint.strip() in ("/", "per") or exponent == "-1"
            power = f"^{exponent}" if exponent and exponent != "-1" else power
            name += ("/" if divides else " " * bool(name)) + symbol + power
        end, power = term.end(), ""
    return Unit(name, end) if end else None


def _noun(terms: list[re.Match[str]]) -> Unit | None:
    """The last word of a phrase such as "paper clips", in the singular."""
    if not terms[0][1] or len(terms[0][2]) < 3 or terms[0][2] in _OPERATIONS:
        return None
    phrase = [terms[0]]
    for term in terms[1:]:
        if term[1] != " ":
            break
        phrase.append(term)
    noun = re.sub(r"(?<=[sxh])es$|(?<!s)s$", "", phrase[-1][2].lower().replace("ies", "y"))
    adjective = phrase[-2][2].lower() if len(phrase) > 1 else ""
    return Unit("" if noun == "unit" else noun, phrase[-1].end(), False, adjective)
