"""Wrappers for what vLLM has no hook for. They leave every other kind of model as it was."""

import functools

import wrapt

from vllm_prism.plugin import vllm_is_supported


@functools.cache
def apply() -> None:
    """The `vllm.general_plugins` entry point. Each module is wrapped if and when it is imported."""
    if not vllm_is_supported():
        return
    from vllm_prism_patches import arguments, engine, offline

    arguments.patch()
    wrapt.register_post_import_hook(engine.patch_inputs, "vllm.v1.engine.input_processor")
    wrapt.register_post_import_hook(engine.patch_outputs, "vllm.v1.engine.output_processor")
    wrapt.register_post_import_hook(engine.patch_async_engine, "vllm.v1.engine.async_llm")
    wrapt.register_post_import_hook(engine.patch_core, "vllm.v1.engine.core")
    wrapt.register_post_import_hook(engine.patch_executor, "vllm.v1.executor.multiproc_executor")
    wrapt.register_post_import_hook(engine.patch_client, "vllm.v1.engine.core_client")
    wrapt.register_post_import_hook(offline.patch, "vllm.entrypoints.llm")


@functools.cache
def prepare() -> None:
    """A `vllm.platform_plugins` entry point that offers no platform.

    vLLM loads general plugins only once it has built its `EngineArgs`, too late for `LLM(sampler=...)`.
    Platform plugins run while `LLM` is still being imported.
    """

    def accept_keywords(module: object) -> None:
        from vllm_prism_patches import arguments

        arguments.patch()

    if vllm_is_supported():
        wrapt.register_post_import_hook(accept_keywords, "vllm.entrypoints.common.offline")
