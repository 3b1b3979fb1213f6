"""An answer that a reply marks: in boxes, in `<answer>` tags or after `####`."""

import re
from collections.abc import Sequence

from vllm_prism.answers.answer import Answer
from vllm_prism.answers.boxes import Box, find_boxes, is_placeholder
from vllm_prism.answers.conclusions import (
    MAX_SENTENCE_LENGTH,
    closing_sentences,
    concluding_answer,
)
from vllm_prism.answers.statements import is_short, stated_answer
from vllm_prism.answers.values import read_value

_MAX_PARTS = 8
_RETRACTION = re.compile(r"\b(?:wait|correction|mistake|actually|oops)\b", re.IGNORECASE)
_PART_LABEL = re.compile(r"(?:^|\s)[*_]{0,2}(?:\(?([a-e])\)|[Pp]art \(?([a-eA-E1-5])\b)")
_BETWEEN_PARTS = re.compile(r"(?:[\s$,;]|\\[()\[\]]|\\q?quad|\band\b|\bor\b)*+(?P<variable>[A-Za-z] ?= ?)?")


def marked_answer(text: str, is_cut_off: bool) -> Answer | None:
    """What is in boxes, else in `<answer>` tags, else after `####`."""
    if boxes := find_boxes(text):
        retraction = None if is_cut_off else _RETRACTION.search(text, boxes[-1].end)
        corrected = stated_answer(text[retraction.start() :]) if retraction else None
        return corrected or _in_parts(text, boxes) or read_value(boxes[-1].contents)
    # Models often leave the element open, or misspell its end.
    elements = (part.partition("</") for part in reversed(text.split("<answer>")[1:]))
    for contents, closing, _ in elements:
        if (closing or not is_cut_off) and not is_placeholder(contents):
            return _in_tags(contents.strip())
    _, hashes, tail = text.rpartition("####")
    line, line_break, rest = tail.lstrip().partition("\n")
    if not hashes or is_placeholder(line) or (is_cut_off and not line_break):
        return None
    answer = read_value(line[:MAX_SENTENCE_LENGTH])
    is_heading = rest.strip() and answer and (answer.kind != "number" or re.search("[A-Za-z]", line))
    return None if is_heading else answer


def _in_tags(contents: str) -> Answer | None:
    """Tags may hold a value, a box that was never closed, or a whole paragraph."""
    _, unclosed_box, boxed = contents.rpartition("\\boxed{")
    if unclosed_box and not is_placeholder(boxed):
        boxed = boxed.lstrip("}").rstrip(">")
        return read_value(boxed + "}" * (boxed.count("{") - boxed.count("}")))
    answer = stated_answer(contents) or read_value(contents)
    if answer and answer.kind == "text" and not is_short(answer.text):
        return concluding_answer((closing_sentences(contents, 1) or [""])[0], False) or answer
    return answer


def _in_parts(text: str, boxes: Sequence[Box]) -> Answer | None:
    """Boxes for parts (a) and (b), or side by side, are one answer. Otherwise a later corrects an earlier."""
    if len(boxes) == 1:
        return None
    boxes = boxes[-_MAX_PARTS:]
    gaps = [
        text[start : box.start] for start, box in zip([0, *(box.end for box in boxes)], boxes, strict=False)
    ]
    labels = [("".join(found[-1]).lower() if (found := _PART_LABEL.findall(gap)) else "") for gap in gaps]
    labelled = {label: box.contents for label, box in zip(labels, boxes, strict=True) if label}
    contents, is_ordered = [labelled[label] for label in sorted(labelled)], True
    if len(labelled) < 2:
        contents, is_ordered = [boxes[-1].contents], False
        for gap, earlier in zip(gaps[:0:-1], boxes[-2::-1], strict=True):
            if not (between := _BETWEEN_PARTS.fullmatch(gap)) or not re.search(r"[,;=]|and|or", gap):
                break
            contents.insert(0, earlier.contents)
            is_ordered = is_ordered or bool(between["variable"] and " or " not in gap)
    parts = [part for part in map(read_value, contents) if part]
    keys = [(part.kind, part.value, part.unit) for part in parts]
    if len(parts) < 2 or (not is_ordered and len(set(keys)) < 2):
        return None
    if not is_ordered and all(part.kind in ("number", "expression") for part in parts):
        return read_value(", ".join(part.text for part in parts))
    shown = "; ".join(part.text for part in parts)
    return Answer(shown, "parts", tuple(keys) if is_ordered else frozenset(keys))
