"""vLLM's settings for compilation and CUDA graphs, with the defaults that suit our steps."""

from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.config.utils import is_runtime_default
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.math_utils import round_up

logger = init_logger(f"vllm.{__name__}")

# A longer step keeps the GPU busy for longer than the host takes to issue it, even for a small model.
MAX_GRAPH_TOKENS = 4096
_ATTENTION_OP = "vllm::prism_attention"


def padded(num_tokens: int) -> int:
    """The next size that kernels are warmed up for. The steps are within a matrix product's tile."""
    for limit, step in ((64, 16), (512, 32), (1024, 64)):
        if num_tokens <= limit:
            return round_up(num_tokens, step)
    return round_up(num_tokens, 128)


def padded_sizes(limit: int) -> list[int]:
    return sorted({min(padded(size), limit) for size in range(1, limit + 1)})


def configure_compilation(vllm_config: VllmConfig) -> None:
    """Call before vLLM fills in its own defaults."""
    config = vllm_config.compilation_config
    if not is_runtime_default(config.mode) and config.mode == CompilationMode.STOCK_TORCH_COMPILE:
        logger.warning("vllm-prism compiles through vLLM's compiler, not stock torch.compile.")
        config.mode = CompilationMode.VLLM_COMPILE
    if config.splitting_ops is None or config.splitting_ops:
        config.splitting_ops = list(dict.fromkeys([*(config.splitting_ops or ()), _ATTENTION_OP]))
    if current_platform.device_type == "cpu":
        _configure_for_cpu(vllm_config)
    else:
        _configure_for_gpu(vllm_config)


def _configure_for_cpu(vllm_config: VllmConfig) -> None:
    config = vllm_config.compilation_config
    # Compiling needs a C++ compiler and gains little here, so it is done only when asked for.
    if is_runtime_default(config.mode) and vllm_config.optimization_level == VllmConfig.optimization_level:
        config.mode = CompilationMode.NONE
    asks_for_graphs = not is_runtime_default(config.cudagraph_mode) and config.cudagraph_mode
    if asks_for_graphs or _graph_sizes_are_stated(vllm_config) or vllm_config.attention_config.backend:
        logger.warning("CUDA graphs and attention backends need a GPU; their options have no effect here.")
    config.cudagraph_mode = CUDAGraphMode.NONE
    config.compile_sizes = config.compile_sizes or []
    # Only vLLM's passes can lower its wrapped operations, and those passes need a GPU.
    config.ir_enable_torch_wrap = False
    vllm_config.kernel_config.enable_jit_warmup = False


def _configure_for_gpu(vllm_config: VllmConfig) -> None:
    config, kernels = vllm_config.compilation_config, vllm_config.kernel_config
    if not is_runtime_default(config.cudagraph_mode) and config.cudagraph_mode == CUDAGraphMode.FULL:
        logger.warning(
            "Only steps of short rows are captured whole; using cudagraph_mode FULL_AND_PIECEWISE."
        )
        config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    by_request = config.decode_cudagraph_capture_request_sizes or config.max_decode_cudagraph_capture_requests
    if by_request or vllm_config.performance_mode != VllmConfig.performance_mode:
        logger.warning("Graphs are sized by tokens: performance_mode and sizes by request have no effect.")
    if config.prefill_cudagraph_capture_token_sizes is None and config.cudagraph_capture_sizes is None:
        limits = (
            config.max_prefill_cudagraph_capture_tokens,
            config.max_cudagraph_capture_size,
            MAX_GRAPH_TOKENS,
        )
        limit = next(limit for limit in limits if limit is not None)
        config.prefill_cudagraph_capture_token_sizes = padded_sizes(
            min(limit, vllm_config.scheduler_config.max_num_batched_tokens)
        )
    # FlashInfer's experts, which vLLM prefers on Hopper, compile and tune for each size as it comes.
    is_hopper = current_platform.is_device_capability_family(90)
    if kernels.moe_backend == "auto" and is_hopper and not vllm_config.model_config.quantization:
        kernels.moe_backend = "triton"


def _graph_sizes_are_stated(vllm_config: VllmConfig) -> bool:
    config = vllm_config.compilation_config
    return any(value for name, value in vars(config).items() if "cudagraph_capture" in name)
