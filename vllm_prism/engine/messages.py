"""The two messages of a step, and the two that a request and its report travel in."""

from dataclasses import dataclass, field

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from vllm_prism.compute.pages import Layout
from vllm_prism.compute.sampler import Draws

# In `SamplingParams.extra_args`: the settings and notes that the front end resolved.
RESOLVED_KEY = "prism_resolved"
# In `EngineCoreOutput.kv_transfer_params`, the one free-form field that reaches the front end.
REPORT_KEY = "prism"


@dataclass
class Forward:
    """One pass of the diffusion model."""

    tokens: np.ndarray
    positions: np.ndarray
    layout: Layout
    draws: Draws


@dataclass
class PrismSchedulerOutput(SchedulerOutput):
    """`external_prompts` are for the external verifier, in its vocabulary."""

    forward: Forward | None = None
    external_prompts: list[list[int]] = field(default_factory=list)


@dataclass
class PrismRunnerOutput(ModelRunnerOutput):
    """`results` is what the `Sampler` made of the forward."""

    results: np.ndarray | None = None
    external_scores: list[float] = field(default_factory=list)
