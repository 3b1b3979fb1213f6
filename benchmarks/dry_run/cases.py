"""What the dry run tries, and the counts that each case must meet."""

import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.dry_run.card import CARDS
from benchmarks.dry_run.engine import Outcome, pretend, run_search

# For the mean step of a search.
TARGETS = {"launches": 120, "Python calls": 2500}
# For every step.
LIMITS = {"uploads": 2, "pageable uploads": 0}
MODELS = {"llada": "LLADA_8B", "dream": "DREAM_7B", "llada2": "LLADA2_MINI", "fast_dllm": "FAST_DLLM_7B"}
# These run on the larger card alone, with and without fp8.
MORE_MODELS = {
    "sdar": "SDAR_8B",
    "sdar_moe": "SDAR_30B",
    "llada_moe": "LLADA_MOE_7B",
    "mdlm": "MDLM_06B",
    "bd3lm": "BD3LM_06B",
}
_FOUR_BITS = ("compressed-w4a16", "awq", "gptq")
QUANTIZATIONS = ("fp8", "compressed-fp8", *_FOUR_BITS)
# A desktop's windows.
_BYTES_IN_USE = {"h100": 0, "4090": 3 << 29}


class Case(NamedTuple):
    """`layers` cuts the model short and `max_tokens` the reply, for a quicker run."""

    card: str
    model: str
    quantization: str | None = None
    layers: int | None = None
    flags: tuple[str, ...] = ()
    prompt_length: int | None = None
    max_tokens: int | None = None

    def __str__(self) -> str:
        depth = self.layers and f"{self.layers} layers"
        prompt = self.prompt_length and f"prompt of {self.prompt_length}"
        return " ".join(filter(None, (self.card, self.model, self.quantization, depth, prompt, *self.flags)))


SHORT = [Case("h100", "llada", max_tokens=48), Case("4090", "llada2", "gptq", layers=2, max_tokens=48)]
FULL = [
    # LLaDA2-mini's 30 GiB of weights fit the smaller card only quantized.
    *(Case(card, model) for card in CARDS for model in MODELS if (card, model) != ("4090", "llada2")),
    *(Case(card, model, scheme) for card in CARDS for model in list(MODELS)[:3] for scheme in QUANTIZATIONS),
    *(Case("h100", model, scheme) for model in MORE_MODELS for scheme in (None, "fp8")),
    Case("4090", "dream", flags=("--attention-backend=TRITON_ATTN",)),
    Case("4090", "llada", prompt_length=2000),
]


def run_case(case: Case) -> Outcome:
    device = pretend(CARDS[case.card], _BYTES_IN_USE[case.card])
    from benchmarks import checkpoints
    from benchmarks.dry_run.checkpoints import write_hollow_checkpoint

    shape = getattr(checkpoints, (MODELS | MORE_MODELS)[case.model])
    flags = [*case.flags, *(["--quantization", "fp8"] if case.quantization == "fp8" else [])]
    if (case.card, case.model) == ("h100", "llada2") and case.quantization in _FOUR_BITS:
        # vLLM would choose Humming's experts there, which only a real device can build.
        flags.append("--moe-backend=marlin")
    with tempfile.TemporaryDirectory() as folder:
        write_hollow_checkpoint(
            replace(shape, layers=case.layers or shape.layers), case.quantization, Path(folder)
        )
        return run_search(device, Path(folder), flags, case.prompt_length, case.max_tokens)


def misses(outcome: Outcome) -> list[str]:
    found = [name for name, target in TARGETS.items() if fmean(step[name] for step in outcome.steps) > target]
    found += [name for name, limit in LIMITS.items() if max(step[name] for step in outcome.steps) > limit]
    found += [f"{name} compiled late" for name in outcome.compiled_later]
    if not outcome.num_cached_steps:
        found.append("no step used the KV cache")
    return found if outcome.is_on_fast_path else [*found, "the fast path failed"]


def describe(outcome: Outcome) -> str:
    def counts(name: str) -> str:
        values = [step[name] for step in outcome.steps]
        return f"{fmean(values):.0f} {name} (at most {max(values)})"

    return (
        f"{len(outcome.steps)} steps, each with {', '.join(map(counts, TARGETS | LIMITS))}; "
        f"{len(outcome.compiled_at_start)} kernels compiled at start-up, "
        f"{len(outcome.compiled_later)} later; "
        f"{outcome.num_cached_steps} steps on the cache, {outcome.computed_tokens:,} tokens computed; "
        f"KV cache {outcome.cache_bytes / 2**30:.1f} GiB, peak {outcome.peak_bytes / 2**30:.1f} GiB"
    )
