"""The syntax of `template`."""

import re

_HOLE = re.compile(r"<\|mask(?::([1-9][0-9]{0,8}))?\|>")
_LIKE_A_HOLE = re.compile(r"<\|\s*(?:mdm_)?mask[^<>]{0,20}>", re.IGNORECASE)


def parse_template(template: str) -> list[tuple[str, int]]:
    """Each stretch of fixed text, with the number of masks after it."""
    parts = _HOLE.split(template)
    texts, counts = parts[::2], [int(count or 1) for count in parts[1::2]]
    for match in filter(None, map(_LIKE_A_HOLE.search, texts)):
        raise ValueError(f"{match[0]} is not a hole; write <|mask|>, or <|mask:8|> for eight tokens")
    if not counts:
        raise ValueError("it has no hole to fill; write <|mask|>, or <|mask:8|> for eight tokens")
    return list(zip(texts, [*counts, 0], strict=True))
