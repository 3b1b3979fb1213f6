"""Dates and times of day. As algebra, 2020-01-07 would be a subtraction."""

import re

_MONTHS = "january february march april may june july august september october november december".split()
_MONTH = rf"(?P<month>{'|'.join(f'{name[:3]}(?:{name[3:]})?' for name in _MONTHS)}|sept)\b\.?"
_DAY = r"(?P<day>\d\d?)(?!\d)(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>\d{4})(?!\d)"
_WEEKDAY = r"(?:on )?(?:(?:mon|tues|wednes|thurs|fri|satur|sun)day,? )?(?:the )?"
_LATE_DAY = r"(?P<day>1[3-9]|[23]\d)"
# The order of 03/05/2021 can't be known, so such a date stays text.
_DATES = [
    re.compile(_WEEKDAY + pattern, re.IGNORECASE)
    for pattern in (
        rf"{_YEAR}[-/年](?P<month>\d\d?)[-/月]{_DAY}日?",
        rf"(?P<month>\d\d?)[-/]{_LATE_DAY}[-/]{_YEAR}",
        rf"{_LATE_DAY}[-/.](?P<month>\d\d?)[-/.]{_YEAR}",
        rf"{_MONTH} (?:the )?{_DAY}(?:,? {_YEAR})?",
        rf"(?:{_DAY}\.? (?:of )?)?{_MONTH}(?:,? {_YEAR}|(?(day)|(?!)))",
    )
]
_CLOCK = re.compile(
    r"(?:at )?(?P<hour>\d\d?)(?::(?P<minute>\d\d))? ?(?P<half>[ap])\.?m\b\.?"
    r"|(?P<late_hour>1[3-9]|2[0-3]):(?P<late_minute>[0-5]\d)(?![\d:])",
    re.IGNORECASE,
)


def match_time(text: str) -> tuple[str, int] | None:
    """The date or time that a text starts with, in one spelling, and where it ends."""
    for pattern in _DATES:
        if date := pattern.match(text):
            month = date["month"].lower()
            if not month.isdigit():
                month = str([name[:3] for name in _MONTHS].index(month[:3]) + 1)
            return f"{date['year']}-{int(month)}-{int(date['day'] or 0)}", date.end()
    if clock := _CLOCK.match(text):
        if clock["half"]:
            hour = int(clock["hour"]) % 12 + 12 * (clock["half"] in "pP")
            return f"{hour}:{clock['minute'] or '00'}", clock.end()
        return clock[0], clock.end()
    return None
