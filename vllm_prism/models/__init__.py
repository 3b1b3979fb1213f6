"""The model families. Importing this loads their configs only; `decoder` holds the network."""

from vllm_prism.models.dream import DreamConfig
from vllm_prism.models.family import FamilyConfig
from vllm_prism.models.fast_dllm import FastDLLMConfig
from vllm_prism.models.llada import LLaDAConfig
from vllm_prism.models.llada2 import LLaDA2Config

FAMILIES: tuple[type[FamilyConfig], ...] = (LLaDAConfig, DreamConfig, LLaDA2Config, FastDLLMConfig)
