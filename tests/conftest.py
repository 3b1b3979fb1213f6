import functools
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ.update(VLLM_NO_USAGE_STATS="1", RAY_USAGE_STATS_ENABLED="0", VLLM_HOST_IP="127.0.0.1")
# A test that needs the hub skips if it does not answer, whatever wait the machine is set up for.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "120"

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

GOLDEN = Path(__file__).parent / "golden"
SHARED = Path(__file__).parents[2] / "shared"


SERVERS = {"server", "dream_server"}
SLOW_FIXTURES = {*SERVERS, "engine", "smol", "browser"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
        # A group runs on one worker, so each server and each module's fixture starts once.
        is_served = SERVERS.intersection(item.fixturenames)
        item.add_marker(pytest.mark.xdist_group("servers" if is_served else item.path.stem))
    # With no GPU, test_gpu_path.py runs the tests marked `triton` under its interpreter.
    if not (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET")):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("triton")])
        items[:] = [item for item in items if not item.get_closest_marker("triton")]


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the outside test data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def engine():
    """Starts a real engine inside this process, once for each model and set of arguments.

    That takes a second where a child process takes ten, and lets a test see the scheduler.
    `engine.__wrapped__` starts one that no other test gets.
    """

    @functools.cache
    def start(model, **arguments):
        from vllm import LLM

        path = GOLDEN / model if (GOLDEN / model).is_dir() else model
        defaults = {"dtype": "float32", "kv_cache_memory_bytes": 1 << 28, "use_tqdm_on_load": False}
        # Each start would look for garbage among all the engines before it, which takes seconds.
        with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"), mock.patch("gc.unfreeze"):
            llm = LLM(str(path), **defaults | arguments)
        runner = llm.llm_engine.model_executor.driver_worker.model_runner
        assert runner.device.type == "cpu" or runner.execution.is_fast, "the fast path failed"
        return llm

    return start


@pytest.fixture(scope="session")
def smol():
    """SmolLM2-135M-Instruct, as published."""
    from examples.smollm2 import SOURCE, download

    try:
        return download()
    except OSError as error:
        pytest.skip(f"needs {SOURCE} from the Hugging Face hub: {error}")


@pytest.fixture(scope="session")
def smol_in_our_layout(smol, tmp_path_factory):
    from examples.smollm2 import convert

    return convert(smol, tmp_path_factory.mktemp("smollm2"))


@pytest.fixture(scope="session")
def demo_llm(engine):
    from vllm_prism import DEMO_MODEL

    return engine(DEMO_MODEL)
