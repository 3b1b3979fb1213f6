"""`vllm-prism eval` through the real engine."""

import json
import shutil
import subprocess
import sys
from statistics import fmean

import pytest
from PIL import Image

from tests.evaluate.support import contents, evaluate, results, saved
from vllm_prism import DEMO_MODEL, demo
from vllm_prism.evaluate.answering import answer_all
from vllm_prism.evaluate.methods import DEFAULT_METHODS, Method
from vllm_prism.evaluate.plots import entropy_figure
from vllm_prism.evaluate.problem import Problem
from vllm_prism.evaluate.store import locked

NUM_PROBLEMS = 10
DEMO = ("--task", "demo", "--limit", NUM_PROBLEMS, "--seed", 3)


@pytest.fixture(scope="module")
def finished(demo_llm, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    evaluate(demo_llm, out, *DEMO)
    return out


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def test_rows_follow_from_the_saved_answers(finished):
    rows, truths = results(finished), [problem["answer"] for problem in demo.problems(NUM_PROBLEMS, 3)]
    assert tuple(rows) == DEFAULT_METHODS
    for name, row in rows.items():
        reports = [record["report"] for record in saved(finished, name)]
        assert row["correct"] == [r["answer"] == truth for r, truth in zip(reports, truths, strict=True)]
        assert row["interval"][0] <= row["accuracy"] == fmean(row["correct"]) <= row["interval"][1]
        for cost in ("nfe", "verifier_calls", "computed_tokens"):
            assert row[cost] == fmean(report[cost] for report in reports)
        assert len({report["settings"]["seed"] for report in reports}) == NUM_PROBLEMS
        assert sum(stage["count"] for stage in row["verifier"]) == round(row["verifier_calls"] * NUM_PROBLEMS)
        assert row["paper"] is None
        answers = [[candidate["answer"] for candidate in report["candidates"]] for report in reports]
        assert row["any_right"] == fmean(truth in own for truth, own in zip(truths, answers, strict=True))
        assert row["candidates"] == fmean(map(len, answers))
    assert rows["prism-k8"]["accuracy"] >= 0.5
    assert rows["greedy"]["settings"].items() >= {"initial_width": 1, "temperature": 0}.items()
    assert rows["one-sample"]["settings"]["temperature"] > 0


def test_any_of_k_shows_what_a_poor_verifier_loses(demo_llm, tmp_path):
    row = evaluate(demo_llm, tmp_path, *DEMO, "--method", "chance:final_width=16,verifier=random,vote=best")[
        "chance"
    ]
    assert row["any_right"] > row["accuracy"]
    assert f" {100 * row['any_right']:.1f} | 16.0 |" in (tmp_path / "results.md").read_text()


def test_the_verifier_is_measured_at_each_prune_and_at_the_end(finished):
    rows, truths = results(finished), [problem["answer"] for problem in demo.problems(NUM_PROBLEMS, 3)]
    assert [stage["stage"] for stage in rows["best-of-16"]["verifier"]] == ["final"]
    first, *_, final = rows["prism-k2"]["verifier"]
    assert (first["stage"], final["stage"]) == ("prune 1", "final")
    assert first["auc"] > 0.6
    assert final["right"] == fmean(
        candidate["answer"] == truths[record["problem"]]
        for record in saved(finished, "prism-k2")
        for candidate in record["report"]["candidates"]
    )


def test_plots_are_drawn_with_the_window_marked(finished):
    for name in ("accuracy.png", "entropy.png"):
        assert Image.open(finished / name).convert("L").getextrema() == (0, 255)
    row = results(finished)["prism-k2"]
    thinning = [step["step"] for step in row["steps"] if step["stage"] == "thin"]
    [panel] = entropy_figure("title", [row]).axes
    [window] = panel.patches
    assert (window.get_x(), window.get_width()) == (thinning[0] - 0.5, len(thinning))
    assert list(panel.lines[-1].get_ydata()) == [step["entropy"] for step in row["steps"]]


def test_a_finished_run_needs_no_engine_for_another_baseline_or_fewer_problems(out):
    before = results(out)
    methods = ("--method", "one-sample", "--method", "prism-k8", "--baseline", "prism-k8")
    rows = evaluate(None, out, *DEMO, "--limit", 7, "--gpu-memory-utilization", 0.5, *methods)
    assert rows["one-sample"]["correct"] == before["one-sample"]["correct"][:7]
    assert rows["prism-k8"]["difference"] is None
    gain = rows["one-sample"]["accuracy"] - rows["prism-k8"]["accuracy"]
    assert rows["one-sample"]["difference"]["accuracy"] == pytest.approx(gain)


def test_an_interrupted_run_resumes_to_the_same_answers(demo_llm, finished, out):
    path = out / "answers" / "prism-k4.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    kept = b"".join(lines[:5])
    path.write_bytes(kept + lines[5][:40])
    evaluate(demo_llm, out, *DEMO, "--limit", NUM_PROBLEMS + 2, "--method", "prism-k4")
    assert path.read_bytes().startswith(kept)
    resumed = saved(out, "prism-k4")
    assert [record["problem"] for record in resumed] == list(range(NUM_PROBLEMS + 2))
    for again, first in zip(resumed, saved(finished, "prism-k4"), strict=False):
        assert (again["text"], again["report"]["nfe"]) == (first["text"], first["report"]["nfe"])


def test_answers_come_as_they_finish_and_stopping_frees_the_engine(demo_llm):
    problems = {index: Problem(row["question"]) for index, row in enumerate(demo.problems(8, 0))}
    answers = answer_all(demo_llm, Method("prism", {}), problems)
    next(answers)
    assert demo_llm.llm_engine.has_unfinished_requests()
    answers.close()
    assert not demo_llm.llm_engine.has_unfinished_requests()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--seed", 4), "other data or prompts: problem 1 differs"),
        (("--prism-cache", "shared"), "cache was unset and is now shared"),
        (("--prism-seed", 1), "seed was unset and is now 1"),
        (("--prism-block-length", 32), "block_length was unset and is now 32"),
        (("--dtype", "bfloat16"), "dtype was unset and is now bfloat16"),
    ],
)
def test_resuming_refuses_other_data_or_settings(arguments, cause, out):
    before = contents(out)
    with pytest.raises(ValueError, match=cause):
        evaluate(None, out, *DEMO, *arguments)
    assert contents(out) == before


def test_a_checkpoint_may_move_but_not_change(out, tmp_path):
    model = shutil.copytree(DEMO_MODEL, tmp_path / "moved")
    assert list(evaluate(None, out, *DEMO, "--method", "greedy", model=model)) == ["greedy"]
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"more")
    with pytest.raises(ValueError, match=r"model file model\.safetensors was"):
        evaluate(None, out, *DEMO, model=model)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [('{"format": 2', '{"format": 3', "has format 3"), ('{"problem": 0', "{", r"line \d+ is damaged")],
)
def test_unreadable_answers_are_refused(old, new, cause, out):
    path = out / "answers" / "greedy.jsonl"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=cause):
        evaluate(None, out, *DEMO)


def test_a_directory_in_other_use_is_refused(tmp_path):
    with locked(tmp_path), pytest.raises(ValueError, match="another run is writing"):
        evaluate(None, tmp_path, *DEMO)
    (tmp_path / "results.json").write_text("theirs")
    with pytest.raises(ValueError, match=r"has results\.json but no problems\.jsonl"):
        evaluate(None, tmp_path, *DEMO)


def test_a_false_start_does_not_bind_the_directory(demo_llm, tmp_path):
    with pytest.raises(ValueError, match="method greedy, problem 1: max_tokens"):
        evaluate(demo_llm, tmp_path, *DEMO, "--prism-max-tokens", 100_000)
    assert list(evaluate(demo_llm, tmp_path, *DEMO, "--seed", 9, "--method", "greedy")) == ["greedy"]


def test_a_sweep_reaches_the_engine_and_its_names_stay_text(demo_llm, tmp_path):
    name = r"../a|<b>$\x$"
    options = ("--method", f"{name}:final_width=2", "--sweep", "cache=exact,shared", "--no-prism-trace")
    rows = evaluate(demo_llm, tmp_path / "out", *DEMO, "--limit", 2, *options)
    exact, shared = rows[f"{name}:cache=exact"], rows[f"{name}:cache=shared"]
    assert exact["settings"].items() >= {"cache": "exact", "final_width": 2}.items()
    assert shared["settings"] == exact["settings"] | {"cache": "shared", "horizon": 512}
    assert exact["computed_tokens"] != shared["computed_tokens"]
    assert exact["steps"] == [] and not (tmp_path / "out" / "entropy.png").exists()
    assert r"| ../a\|\<b\>\$\\x\$:cache=exact " in (tmp_path / "out" / "results.md").read_text()
    assert len(list((tmp_path / "out" / "answers").iterdir())) == 2


@pytest.mark.parametrize(
    ("task", "file", "paper"),
    [
        ("gsm8k", "gsm8k_test", "74.24 | 283"),
        ("math500", "math500_test", "30.16 | 334"),
        ("humaneval", "humaneval", "71.34 | 549"),
        ("mbpp", "mbpp_test", "29.40 | 561"),
    ],
)
def test_real_task_files_run_on_a_tiny_checkpoint(task, file, paper, engine, shared, tmp_path):
    llm = engine("llada")
    data = ("--task", task, "--data", shared / "data" / f"{file}.jsonl", "--limit", 1)
    options = ("--prism-max-tokens", 8, "--prism-block-length", 8, "--allow-code-execution")
    methods = ("--method", "greedy", "--method", "prism-k2")
    rows = evaluate(llm, tmp_path, *data, *options, *methods, model=llm.model_config.model)
    assert rows["prism-k2"]["nfe"] > rows["greedy"]["nfe"] > 0
    assert rows["prism-k2"]["verifier"][0]["count"] > 2
    assert rows["greedy"]["paper"] is None
    table = " ".join((tmp_path / "results.md").read_text().split())
    assert paper in table and "authors report for LLaDA-8B-Instruct" in table


def test_a_maths_task_keeps_the_papers_length_on_a_block_causal_model(engine, tmp_path):
    llm, data = engine("llada2"), tmp_path / "mine.jsonl"
    data.write_text(json.dumps({"question": "1 + 1?", "answer": "#### 2"}))
    options = ("--task", "gsm8k", "--data", data, "--method", "greedy", "--prism-steps-per-block", 1)
    rows = evaluate(llm, tmp_path / "out", *options, model=llm.model_config.model)
    assert rows["greedy"]["settings"]["max_tokens"] == 256


def test_the_command_runs_in_a_process_of_its_own(finished, tmp_path):
    data = tmp_path / "mine.jsonl"
    data.write_text("\n".join(map(json.dumps, demo.problems(3, 3))))
    arguments = ["--task", "demo", "--data", data, "--method", "prism-k8", "--dtype", "float32"]
    run = subprocess.run(
        [sys.executable, "-m", "vllm_prism.cli", "eval", DEMO_MODEL, *arguments, "--out", tmp_path / "out"],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith((tmp_path / "out" / "results.md").read_text())
    texts = [[record["text"] for record in saved(out, "prism-k8")] for out in (tmp_path / "out", finished)]
    assert texts[0] == texts[1][:3]
