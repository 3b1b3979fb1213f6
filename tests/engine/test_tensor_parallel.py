"""Two worker processes over gloo give the tokens of one."""

import json
import subprocess
import sys

import pytest

from tests.helpers import GOLDEN, ask

SETTINGS = {
    "initial_width": 4,
    "final_width": 2,
    "block_length": 8,
    "max_tokens": 20,
    "refresh_below": 0.1,
    "seed": 0,
}
SCRIPT = """
import json, sys
from vllm import LLM

# vllm_prism is not imported yet: the plugin alone has to make these keywords work.
llm = LLM(sys.argv[1], sampler="prism", tensor_parallel_size=2, kv_cache_memory_bytes=1 << 26,
          dtype="float32", **{f"prism_{name}": value for name, value in json.loads(sys.argv[2]).items()})
from vllm_prism import report

(output,) = llm.chat([{"role": "user", "content": "Hi"}])
with open(sys.argv[3], "w") as file:
    json.dump([candidate.text for candidate in report(output).candidates], file)
"""


# Fast-dLLM v2's network is Dream's.
@pytest.mark.parametrize("family", ["llada", "dream", "llada2"])
def test_two_ranks_give_the_tokens_of_one(engine, family, tmp_path):
    result = tmp_path / "texts.json"
    subprocess.run(
        [sys.executable, "-c", SCRIPT, GOLDEN / family, json.dumps(SETTINGS), result], check=True, timeout=300
    )
    alone = ask(engine(family), "Hi", **SETTINGS)[1]
    assert json.loads(result.read_text()) == [candidate.text for candidate in alone.candidates]
