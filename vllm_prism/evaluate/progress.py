"""A progress bar, on a terminal only."""

from collections.abc import Iterable

from rich.console import Console
from rich.markup import escape
from rich.progress import track


def tracked[Item](items: Iterable[Item], total: int, label: str) -> Iterable[Item]:
    console = Console(stderr=True)
    return track(
        items, escape(label), total, console=console, transient=True, disable=not console.is_terminal
    )
