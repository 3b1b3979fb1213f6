"""A stand-in for an NVIDIA card and its driver. `install` must run before vLLM is imported.

vLLM's CUDA platform, worker and layers then run as they would, and Triton compiles each kernel to a cubin
for that card. Nothing is computed: see `device.py` for the tensors.
"""

import contextlib
import ctypes
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    num_bytes: int
    num_multiprocessors: int
    shared_bytes: int


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 81_109 << 20, 132, 232_448),
    "4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 24_114 << 20, 128, 101_376),
}

# What vLLM's compiled libraries link against. Each of the driver's functions answers "no device".
_DRIVER_FUNCTIONS = """cuInit cuGetProcAddress_v2 cuPointerGetAttribute cuTensorMapEncodeTiled cuCtxGetCurrent
    cuCtxSetCurrent cuDeviceGetAttribute cuDevicePrimaryCtxRetain cuGetErrorString cuMemAddressFree
    cuMemAddressReserve cuMemCreate cuMemGetAllocationGranularity cuMemMap cuMemRelease cuMemSetAccess
    cuMemUnmap"""


class Stream(contextlib.nullcontext):
    """Also an event, and a context that selects a stream or a device."""

    cuda_stream = device_index = 0
    device = torch.device("cuda:0")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def wait(self, *args: Any, **kwargs: Any) -> None: ...

    wait_stream = wait_event = synchronize = record = record_event = wait


def install(card: Card) -> None:
    _load_driver()
    _pretend_in_torch(card)
    _pretend_in_triton(card)
    _pretend_in_vllm(card)


def replace_everywhere(**functions: Any) -> None:
    """In both of torch's interfaces to a GPU."""
    for module in (torch.cuda, torch.accelerator):
        for name, function in functions.items():
            if hasattr(module, name):
                # Dynamo wants each of these names to be an object of its own.
                setattr(module, name, function if isinstance(function, type) else _renamed(function))


def _renamed(function: Any) -> Any:
    return lambda *args, **kwargs: function(*args, **kwargs)


def _constant(value: Any = None) -> Any:
    return lambda *args, **kwargs: value


def _load_driver() -> None:
    source = "".join(f"int {name}(void) {{ return 100; }}" for name in _DRIVER_FUNCTIONS.split())
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-xc", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def _pretend_in_torch(card: Card) -> None:
    properties = SimpleNamespace(
        name=card.name,
        gcnArchName=card.name,
        uuid="0",
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=card.num_bytes,
        multi_processor_count=card.num_multiprocessors,
        shared_memory_per_block_optin=card.shared_bytes,
        is_integrated=False,
        L2_cache_size=50 << 20,
        warp_size=32,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
    )
    idle = """set_device set_device_index synchronize empty_cache empty_host_cache manual_seed_all set_stream
        _lazy_init"""
    streams = "current_stream default_stream stream Stream Event device_index"
    replace_everywhere(
        **dict.fromkeys(idle.split(), _constant()),
        **{name: Stream if name.istitle() else _renamed(Stream) for name in streams.split()},
        is_available=_constant(True),
        device_count=_constant(1),
        current_device=_constant(0),
        current_device_index=_constant(0),
        is_current_stream_capturing=_constant(False),
        graph_pool_handle=_constant((0, 1)),
        get_device_properties=_constant(properties),
        get_device_capability=_constant(card.capability),
        get_device_name=_constant(card.name),
        get_rng_state=lambda *device: torch.zeros(0, device="cpu"),
        set_rng_state=_constant(),
    )
    torch.cuda.memory.get_allocator_backend = _constant("pretended")


def _pretend_in_triton(card: Card) -> None:
    import triton
    from triton.backends.compiler import GPUTarget

    limits = {"max_shared_mem": card.shared_bytes, "multiprocessor_count": card.num_multiprocessors}
    driver = SimpleNamespace(
        get_current_device=_constant(0),
        get_current_stream=_constant(0),
        get_current_target=_constant(GPUTarget("cuda", 10 * card.capability[0] + card.capability[1], 32)),
        utils=SimpleNamespace(get_device_properties=_constant(limits)),
    )
    triton.runtime.driver.set_active(driver)
    triton.backends.backends["nvidia"].driver.is_active = _constant(True)


def _pretend_in_vllm(card: Card) -> None:
    import wrapt

    def answer_for_the_card(nvml: Any) -> None:
        nvml.nvmlInit = nvml.nvmlShutdown = _constant()
        nvml.nvmlDeviceGetCount = nvml.nvmlDeviceGetHandleByIndex = _constant(1)
        nvml.nvmlDeviceGetCudaComputeCapability = _constant(card.capability)
        nvml.nvmlDeviceGetName = _constant(card.name)
        nvml.nvmlDeviceGetUUID = _constant("GPU-0")
        nvml.nvmlDeviceGetMemoryInfo = _constant(SimpleNamespace(total=card.num_bytes))

    wrapt.register_post_import_hook(answer_for_the_card, "vllm.third_party.pynvml")
    from vllm.platforms import current_platform

    assert current_platform.is_cuda(), current_platform
    type(current_platform).dist_backend = "gloo"
    # Inductor needs a real device.
    type(current_platform).simple_compile_backend = "eager"
