"""Sets an engine up for our model families."""

from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.models.config import VerifyAndUpdateConfig
from vllm.platforms import current_platform

from vllm_prism.engine.attention.pages import PAGE_SIZE, pages_for
from vllm_prism.engine.compilation import configure_compilation
from vllm_prism.engine.cpu.notice import warn_of_fallback
from vllm_prism.models import FamilyConfig

# A row can't be split, so the token budget must hold the longest. This keeps that affordable.
DEFAULT_MAX_MODEL_LEN = 4096


def is_ours(model_config: ModelConfig | None) -> bool:
    return model_config is not None and isinstance(model_config.hf_config, FamilyConfig)


class PrismEngineConfig(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(model_config: ModelConfig) -> None:
        config = model_config.hf_config
        config.read_name(model_config.model)
        # The operator's verifier may still need what its own tokenizer is better without.
        config.trusts_verifier = model_config.trust_remote_code or getattr(config, "trusts_verifier", False)
        model_config.trust_remote_code &= not config.needs_no_trust
        if model_config.original_max_model_len in (None, -1):
            model_config.max_model_len = min(model_config.max_model_len, DEFAULT_MAX_MODEL_LEN)

    @staticmethod
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        model, cache = vllm_config.model_config, vllm_config.cache_config
        scheduler = vllm_config.scheduler_config
        if model.is_moe and vllm_config.parallel_config.data_parallel_size > 1:
            raise ValueError(
                "data_parallel_size above 1 is not supported by vllm-prism for a mixture of experts."
            )
        if current_platform.is_cuda_alike():
            worker = "vllm_prism.engine.worker.worker.PrismWorker"
        elif current_platform.device_type == "cpu":
            worker = "vllm_prism.engine.cpu.worker.PrismCpuWorker"
            if model.quantization:
                raise ValueError(f"quantization ({model.quantization}) needs a GPU, and none was found.")
            warn_of_fallback(model)
        else:
            raise ValueError(f"vllm-prism runs on CUDA or CPU, not on {current_platform.device_type}.")

        vllm_config.parallel_config.worker_cls = worker
        scheduler.scheduler_cls = "vllm_prism.engine.core.scheduler.PrismScheduler"
        scheduler.async_scheduling = False
        budget = max(scheduler.max_num_batched_tokens, model.max_model_len)
        scheduler.max_num_batched_tokens = pages_for(budget) * PAGE_SIZE
        cache.block_size = PAGE_SIZE
        cache.enable_extensible_kv_cache = False
        # Where every position sees every other, a prefix's keys depend on what follows it.
        cache.enable_prefix_caching &= model.hf_config.conventions.block_causal
        configure_compilation(vllm_config)
