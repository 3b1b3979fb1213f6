"""vLLM's GPU worker around our runner. Device set-up and memory sizing are inherited."""

import gc
import os
import weakref

import torch
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_prism.engine.attention.pages import pages_for
from vllm_prism.engine.forward_builder import MAX_ROWS
from vllm_prism.engine.worker.runner import PrismModelRunner

# The scheduler keeps an object for each page, which a tiny model would have millions of.
_MAX_PAGES = 1 << 16
# What is left of a card that others are using too.
_HEADROOM_BYTES = 1 << 30

# Those of this process that hold a model. They share its process groups.
live_workers: weakref.WeakSet["PrismWorker"] = weakref.WeakSet()


class PrismWorker(Worker):
    model_runner: PrismModelRunner  # type: ignore[assignment]

    def init_device(self) -> None:
        """Unless the operator stated a share of the card, take vLLM's default one, or what is free."""
        config = self.cache_config
        if config.gpu_memory_utilization is not None:
            return super().init_device()
        # vLLM refuses to start unless the whole share is free, and measures that as it sets the device up.
        config.gpu_memory_utilization = 0
        super().init_device()
        config.gpu_memory_utilization = None
        share = int(config.resolved_gpu_memory_utilization * self.init_snapshot.total_memory)
        self.requested_memory = min(share, self.init_snapshot.free_memory - _HEADROOM_BYTES)

    def determine_available_memory(self) -> int:
        available, config = super().determine_available_memory(), self.cache_config
        if config.kv_cache_memory_bytes or config.gpu_memory_utilization:
            return available
        return min(available, self.useful_cache_bytes())

    def useful_cache_bytes(self) -> int:
        """Room for twice the rows that a step can hold, each as long as the context."""
        num_pages = min(2 * MAX_ROWS * pages_for(self.model_config.max_model_len), _MAX_PAGES)
        return num_pages * sum(
            layer.spec.page_size_bytes for layer in self.get_kv_cache_layer_configs().values()
        )

    def _make_model_runner(self) -> PrismModelRunner:  # type: ignore[override]
        assert self.device is not None
        # Otherwise the attention kernel of a float32 model would round its inputs to TF32.
        os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
        return PrismModelRunner(self.vllm_config, self.device)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["BLNHC"]

    def compile_or_warm_up_model(self) -> CompilationTimes:
        self.model_runner.warm_up()
        self._maybe_activate_jit_monitor()
        live_workers.add(self)
        gc.unfreeze()
        freeze_gc_heap()
        return CompilationTimes(language_model=self.compilation_config.compilation_time, encoder=0.0)

    def shutdown(self) -> None:
        live_workers.discard(self)
        super().shutdown()

    @torch.inference_mode()
    def execute_dummy_batch(self) -> None:
        self.model_runner.dummy_run()

    def verify(
        self, plain_rows: list[tuple[list[int], int, bool, int]], block_length: int
    ) -> list[float | None]:
        """For `vllm_prism.verify`, through `collective_rpc`."""
        return self.model_runner.verify(plain_rows, block_length)

    def next_kv_transfer_poll_time(self) -> None:
        """There is no KV connector to poll."""

    def probe_forward(self) -> str | None:
        try:
            self.execute_dummy_batch()
            self.synchronize_device()
        except Exception as error:
            return repr(error)
        return None
