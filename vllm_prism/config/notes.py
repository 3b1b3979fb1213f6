"""The notes that say how a search's settings differ from those asked for. Saved reports are read by them."""

from collections.abc import Iterable

_REPEATABLE = "temperature 0 was read as repeatable"
# The second is in reports that 0.1.0 saved.
_ADJUSTMENTS = {"max_tokens": "max_tokens was lowered", "cache": "can't fit the KV cache"}


def repeatable(temperature: float, seed: int) -> str:
    return f"{_REPEATABLE}: the search explored at temperature {temperature} with seed {seed}"


def no_search(names: Iterable[str]) -> str:
    return f'{", ".join(names)} had no effect on one trajectory; ask for a search with sampler="prism"'


def lowered_max_tokens(room: int) -> str:
    return f"{_ADJUSTMENTS['max_tokens']} to {room}, which is all that the context has room for"


def shortened_conversation(num_left_out: int, num_turns: int) -> str:
    num_seen = num_turns - num_left_out
    return f"the conversation is too long for the verifier, which saw {num_seen} of its {num_turns} turns"


def was_repeatable(notes: Iterable[str]) -> bool:
    return any(note.startswith(_REPEATABLE) for note in notes)


def adjusted_settings(notes: Iterable[str]) -> set[str]:
    """The settings that were changed to fit one prompt."""
    return {name for note in notes for name, words in _ADJUSTMENTS.items() if words in note}
