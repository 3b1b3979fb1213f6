"""Two worker processes over gloo give the tokens of one."""

import json
import os
import subprocess
import sys

from tests.helpers import GOLDEN, ask

SETTINGS = {
    "initial_width": 4,
    "final_width": 2,
    "block_length": 8,
    "max_tokens": 20,
    "refresh_below": 0.1,
    "seed": 0,
}
# Fast-dLLM v2's network is Dream's.
NETWORKS = ("llada", "dream", "llada2")
SCRIPT = """
import json, sys
from vllm import LLM

result, settings, *models = sys.argv[1:]
keywords = {f"prism_{name}": value for name, value in json.loads(settings).items()}
texts = []
for model in models:
    # At first vllm_prism is not imported: the plugin alone has to make these keywords work.
    llm = LLM(model, sampler="prism", tensor_parallel_size=2, kv_cache_memory_bytes=1 << 26,
              dtype="float32", **keywords)
    from vllm_prism import report

    (output,) = llm.chat([{"role": "user", "content": "Hi"}])
    texts.append([candidate.text for candidate in report(output).candidates])
    llm.llm_engine.engine_core.shutdown()
with open(result, "w") as file:
    json.dump(texts, file)
"""


def test_two_ranks_give_the_tokens_of_one(engine, tmp_path):
    result, models = tmp_path / "texts.json", [GOLDEN / family for family in NETWORKS]
    # Forked engines need not import vLLM again.
    environment = os.environ | {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", SCRIPT, result, json.dumps(SETTINGS), *models]
    subprocess.run(command, env=environment, check=True, timeout=600)
    for family, texts in zip(NETWORKS, json.loads(result.read_text()), strict=True):
        assert texts == [candidate.text for candidate in ask(engine(family), "Hi", **SETTINGS)[1].candidates]
