"""The model families. Importing this loads their configs only; `decoder` holds the network."""

from vllm_prism.models.a2d import A2DQwen2Config, A2DQwen3Config
from vllm_prism.models.dream import DreamConfig
from vllm_prism.models.family import FamilyConfig
from vllm_prism.models.fast_dllm import FastDLLMConfig
from vllm_prism.models.llada import LLaDAConfig
from vllm_prism.models.llada2 import LLaDA2Config
from vllm_prism.models.llada_moe import LLaDAMoEConfig
from vllm_prism.models.sdar import SDARConfig, SDARMoeConfig

# Where two share a `model_type`, transformers is given the later one.
FAMILIES: tuple[type[FamilyConfig], ...] = (
    LLaDAMoEConfig,
    LLaDAConfig,
    DreamConfig,
    LLaDA2Config,
    FastDLLMConfig,
    SDARConfig,
    SDARMoeConfig,
    A2DQwen3Config,
    A2DQwen2Config,
)
