"""The packaged model through the engine: the search has to earn its cost."""

import subprocess
import sys
from pathlib import Path
from statistics import fmean

from tests.helpers import user
from vllm_prism import DEMO_MODEL, PrismParams, report
from vllm_prism.demo import problems, show

PROBLEMS = problems(300, seed=2024)


def accuracy(llm, **settings):
    params = [PrismParams(seed=seed, **settings) for seed in range(len(PROBLEMS))]
    outputs = llm.chat([user(problem["question"]) for problem in PROBLEMS], params, use_tqdm=False)
    return 100 * fmean(report(o).answer == p["answer"] for o, p in zip(outputs, PROBLEMS, strict=True))


def test_search_beats_one_trajectory_and_the_cache_costs_little(demo_llm):
    prism = accuracy(demo_llm)
    assert prism >= accuracy(demo_llm, sampler="plain", temperature=0) + 15
    assert prism >= accuracy(demo_llm, sampler="plain") + 15
    exact = accuracy(demo_llm, cache="exact")
    assert abs(prism - exact) <= 2


def test_demo_shows_a_search_and_each_method(demo_llm, capsys):
    show.compare(demo_llm, PROBLEMS[:30], seed=0)
    printed = capsys.readouterr().out
    assert all(word in printed for word in (*show.METHODS, "pruned", "forked", "vote", "\\boxed"))


def test_model_path_needs_no_vllm():
    script = (
        "import sys; from vllm_prism.cli import main; main(['demo', '--model-path']); "
        "assert not {'vllm', 'torch'} & set(sys.modules)"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script], check=True, capture_output=True, text=True
    ).stdout
    assert printed == DEMO_MODEL + "\n"
    assert sum(file.stat().st_size for file in Path(DEMO_MODEL).iterdir()) < 4_000_000
