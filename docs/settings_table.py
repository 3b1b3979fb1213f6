"""Rewrites the table in settings.md from the settings' declarations: python -m docs.settings_table."""

import re
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from vllm_prism.config.flags import FIELDS

PAGE = Path(__file__).with_name("settings.md")
_TABLE = re.compile(r"\| Setting \| Default \| Meaning \|\n(\|.*\n)*")


def _row(name: str, field: Any) -> str:
    has_default = field.default_factory is None and field.default is not None
    meaning = " ".join(field.description.split()).replace("|", "\\|")
    if get_origin(field.annotation) is Literal:
        meaning += " One of " + ", ".join(f"`{choice}`" for choice in get_args(field.annotation)) + "."
    return f"| `{name}` | {f'`{field.default}`' if has_default else ''} | {meaning} |\n"


def current_page() -> str:
    table = "| Setting | Default | Meaning |\n|---|---|---|\n" + "".join(
        _row(*item) for item in FIELDS.items()
    )
    return _TABLE.sub(lambda _: table, PAGE.read_text(), count=1)


if __name__ == "__main__":
    PAGE.write_text(current_page())
