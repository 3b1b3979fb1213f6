"""A template or a suffix, as the layout of a canvas."""

from collections.abc import Sequence

from vllm_prism.config.settings import MAX_QUESTION_CHARACTERS, SettingError
from vllm_prism.config.template import parse_template
from vllm_prism.decoding.canvas import HOLE
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.serving.refusals import check_unicode


def template_layout(
    template: str, model: ModelInfo, stop: Sequence[str], stop_ids: Sequence[int]
) -> list[int]:
    parts = parse_template(template)
    too_long = SettingError("template", f"it does not fit the context (max_model_len {model.max_length})")
    if sum(num_masks for _, num_masks in parts) >= model.max_length:
        raise too_long
    layout: list[int] = []
    for text, num_masks in parts:
        tokens = model.vocabulary.encode(text)
        if any(string in text for string in stop) or not set(stop_ids).isdisjoint(tokens):
            raise SettingError("stop", "the template's fixed text holds one, so every reply would end there")
        layout += tokens + [HOLE] * num_masks
    if len(layout) >= model.max_length:
        raise too_long
    return layout


def suffix_tokens(suffix: str, model: ModelInfo) -> list[int]:
    if model.conventions.block_causal:
        raise SettingError("suffix", "a block-causal model can't see what follows the block that it writes")
    if len(suffix) > MAX_QUESTION_CHARACTERS:
        raise SettingError("suffix", f"may have at most {MAX_QUESTION_CHARACTERS:,} characters")
    check_unicode("suffix", suffix)
    return model.vocabulary.encode(suffix)
