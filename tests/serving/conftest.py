"""The two servers that all tests of this folder share."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.serving.servers import MAX_WIDTH, POISONED_TOKEN, ROOT, serve
from vllm_prism import DEMO_MODEL

DEMO_CONFIG = f"""
sampler: prism
prism-final-width: 4
prism-window: [0.5, 0.9]
prism-prune-margin: 0
prism-max-width: {MAX_WIDTH}
# Too few for all 16 trajectories of a search, so that they take turns and other searches queue.
num-gpu-blocks-override: 40
"""


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The demo model, searching by default, set up through a YAML file."""
    folder = tmp_path_factory.mktemp("server")
    (folder / "config.yaml").write_text(DEMO_CONFIG)
    with serve(DEMO_MODEL, folder, "--config", str(folder / "config.yaml")) as server:
        yield server


@pytest.fixture(scope="session")
def dream_server(tmp_path_factory):
    """A random Dream with no search flags, which can be paused and runs one request at a time.

    Its generation config has the published temperature of 0, and more values made for other loops.
    The embedding of `POISONED_TOKEN` is NaN, and the model never draws that token.
    """
    folder = tmp_path_factory.mktemp("dream")
    model = Path(shutil.copytree(ROOT / "tests/golden/dream", folder / "model"))
    config = json.loads((model / "generation_config.json").read_text())
    assert config["temperature"] == 0
    config |= {"max_new_tokens": 20, "repetition_penalty": 1.05}
    (model / "generation_config.json").write_text(json.dumps(config))
    _poison(model)
    flags = ["--max-model-len", "512", "--max-num-seqs", "1", "--sse-keep-alive-interval", "1"]
    flags += ["--kv-cache-memory-bytes", str(1 << 24), "--prism-top-k", "20"]
    with serve(model, folder, *flags, VLLM_SERVER_DEV_MODE="1") as server:
        yield server


def _poison(model):
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][POISONED_TOKEN] = float("nan")
    # A logit of 0 is never among the 20 largest.
    weights["lm_head.weight"][POISONED_TOKEN] = 0
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})
