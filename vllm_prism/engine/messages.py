"""The two messages of a step: from the scheduler to the runner, and back."""

from dataclasses import dataclass, field

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from vllm_prism.engine.attention.pages import Layout
from vllm_prism.engine.sample.sampler import SamplingMetadata


@dataclass
class Forward:
    """One pass of the diffusion model."""

    tokens: np.ndarray
    positions: np.ndarray
    layout: Layout
    sampling: SamplingMetadata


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
