"""Grading, the limits on generated code, and the statistics."""

import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.evaluate.support import problems_in
from vllm_prism.evaluate.execution import Limits, runs_to_end
from vllm_prism.evaluate.grading import Attempt, Grader
from vllm_prism.evaluate.metrics import accuracy_interval, paired_difference, verifier_quality
from vllm_prism.evaluate.problem import Problem
from vllm_prism.evaluate.store import Log
from vllm_prism.evaluate.tasks import TASKS

PATIENT = Limits(seconds=120)
RIGHT = "def double(x):\n    return 2 * x"
DOUBLE = {
    "prompt": 'import operator\n\n\ndef double(x):\n    """Twice x."""\n',
    "entry_point": "double",
    "test": "def check(candidate):\n    assert candidate(3) == 6\n",
}


def grade(problems, replies, limits, tmp_path):
    replies = [Attempt(*reply) for reply in replies]
    verdicts = Grader(problems, limits, Log(tmp_path / "grades.jsonl", {})).grade(replies)
    return [verdicts[reply] for reply in replies]


@pytest.mark.parametrize(
    ("task", "file", "solution", "count"),
    [
        ("gsm8k", "gsm8k_test", "{answer}", 1319),
        ("math500", "math500_test", "{solution}", 500),
        ("humaneval", "humaneval", "{canonical_solution}", 164),
        ("mbpp", "mbpp_test", "```python\n{code}\n```", 500),
    ],
    ids=["gsm8k", "math500", "humaneval", "mbpp"],
)
@pytest.mark.slow
def test_reference_solutions_pass(task, file, solution, count, shared, tmp_path):
    path = shared / "data" / f"{file}.jsonl"
    problems = problems_in(path, task)
    solutions = [solution.format_map(json.loads(line)) for line in path.read_bytes().splitlines()]
    limits = PATIENT if TASKS[task].kind == "code" else None
    verdicts = grade(problems, list(enumerate(solutions)), limits, tmp_path)
    assert (len(verdicts), [index for index, right in enumerate(verdicts) if not right]) == (count, [])
    assert grade(problems, [(0, solutions[1]), (1, solutions[2])], limits, tmp_path) == [False, False]


def test_maths_is_graded_by_value(tmp_path):
    problem = TASKS["math500"].row.model_validate({"problem": "Halve 1.", "answer": r"\frac{1}{2}"}).problem()
    replies = [r"So \boxed{0.5}", "It is 1/2.", r"Not 0.5 but \boxed{2}", "No idea", ""]
    assert grade([problem], [(0, text) for text in replies], None, tmp_path) == [True] * 2 + [False] * 3


@pytest.mark.parametrize(
    ("reference", "reply", "is_cut_off", "is_right"),
    [
        (r"6.6\times10^{-34}", r"\boxed{9.1\times10^{-31}}", False, False),
        ("5 km", r"\boxed{5 mm}", False, False),
        ("5 km", r"\boxed{5}", False, True),
        ("18", "The answer is 18. Check: 18 / 3 = 6.", False, True),
        ("12", "We know that a box holds 12", True, False),
        ("12", r"\boxed{12}. To check that", True, True),
    ],
)
def test_grading_reads_a_reply_as_the_vote_does(reference, reply, is_cut_off, is_right, tmp_path):
    assert grade([Problem("?", reference)], [(0, reply, is_cut_off)], None, tmp_path) == [is_right]


@pytest.mark.parametrize(
    ("reply", "is_right"),
    [
        ("    return 2 * x\n", True),
        ("Here:\n```python\ndef double(x):\n    return operator.mul(x, 2)\n```\nDone.", True),
        ("from __future__ import annotations\ndef double(x: Number): return x + x", True),
        ("def double(x): return x + x\nif __name__ == '__main__':\n    input()", True),
        (f"```python\nimport math\n```\nThen:\n```python\n{RIGHT.replace('2', 'math.floor(2)')}\n```", True),
        ("```python\ndef two(): return 2\n```\n```python\ndef double(x): return two() * x\n```", True),
        (f"You gave:\n```python\ndef double(x):\n    pass\n```\nDone:\n```python\n{RIGHT}\n```", True),
        (f"```python\ndef double(x): return x +\n```\nOops:\n```python\n{RIGHT}\n```", True),
        (f"```python\n{RIGHT}\n```\nBetter:\n```python\ndef double(x): return x\n```", False),
        (f"Here it is:\n{RIGHT}\nThat's all.", True),
        (f"```python\n{RIGHT}\nn = int(input())\nprint(double(n))\nassert double(1) == 3\n```", True),
        ("    return 2 * x\n\nprint(double(int(input())))\n```\nIt doubles.", True),
        ("    return x * x\n", False),
        ("def double(x): return 0\nimport sys\nsys.exit(0)", False),
        ("def double(x): return 0\nimport os\nos._exit(0)", False),
        ("I can't say \0 \ud83d", False),
        ("", False),
    ],
    ids=ascii,
)
def test_code_is_right_only_if_its_tests_finish(reply, is_right, tmp_path):
    problem = TASKS["humaneval"].row.model_validate(DOUBLE).problem()
    assert grade([problem], [(0, reply)], PATIENT, tmp_path) == [is_right]


def test_a_program_runs_again_only_under_other_limits(tmp_path):
    problem = TASKS["humaneval"].row.model_validate(DOUBLE).problem()
    runs = tmp_path / "runs"
    replies = [(0, f"    print(end='.', file=open({str(runs)!r}, 'a'), flush=True)\n    return 2 * x")]
    for limits, num_runs in ((PATIENT, 1), (PATIENT, 1), (Limits(seconds=121), 2)):
        assert grade([problem], replies, limits, tmp_path) == [True]
        assert len(runs.read_text()) == num_runs


def test_a_program_that_never_ends_is_stopped():
    assert not runs_to_end(["import signal; signal.pause()"], Limits(seconds=0.3))
    assert not runs_to_end(["while True: pass"], Limits(seconds=0.3))


@pytest.mark.slow
def test_waiting_for_a_processor_is_not_held_against_a_program():
    core = min(os.sched_getaffinity(0))
    program = f"import os, time\nos.sched_setaffinity(0, [{core}])\nwhile time.process_time() < 0.3: pass"
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(runs_to_end, [[program]] * 8, [Limits(seconds=1)] * 8))


def test_only_verdicts_that_no_clock_decided_are_kept(tmp_path, capsys):
    problems, path = [Problem("?", r"2\sqrt{2}")], tmp_path / "grades.jsonl"
    released = {"problem": 0, "answer": r"\sqrt{8}", "correct": False, "limits": None}
    path.write_text(f'{{"format": 1}}\n{json.dumps(released)}\n')
    replies = [(0, rf"\boxed{{{answer}}}") for answer in (r"\sqrt{8}", "3", r"\sum_{k=1}^{10^9} \sin(k^k)")]
    for _ in range(2):
        assert grade(problems, replies, None, tmp_path) == [True, False, False]
        assert "could not be compared by value" in capsys.readouterr().err
        assert [entry["answer"] for entry in Log(path, {}).read()[1:]] == ["3", r"\sqrt{8}"]


def test_memory_is_limited():
    program = ["bytes(300 << 20)"]
    assert runs_to_end(program, Limits(120, megabytes=600))
    assert not runs_to_end(program, Limits(120, megabytes=200))


def test_a_program_gets_no_variables_and_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("EXAMPLE_TOKEN", "private")
    monkeypatch.chdir(tmp_path)
    program = f"""
import os, pathlib, subprocess, sys
assert "EXAMPLE_TOKEN" not in os.environ
pathlib.Path("litter").touch()
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
pathlib.Path({str(tmp_path / "pid")!r}).write_text(str(child.pid))
"""
    assert runs_to_end([program], PATIENT)
    assert [path.name for path in tmp_path.iterdir()] == ["pid"]
    assert any(has_ended(int((tmp_path / "pid").read_text())) for _ in range(100))


def has_ended(pid):
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE or bool(psutil.wait_procs([process], 0.1)[0])
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("hits", "count", "interval"), [(50, 100, (0.4038, 0.5962)), (0, 10, (0, 0.2775)), (10, 10, (0.7225, 1))]
)
def test_wilson_interval(hits, count, interval):
    assert accuracy_interval([index < hits for index in range(count)]) == pytest.approx(interval, abs=1e-4)


def test_paired_interval_counts_only_the_problems_that_changed():
    pairs = [(True, True)] * 500 + [(False, False)] * 458 + [(True, False)] * 30 + [(False, True)] * 10
    gain, interval = paired_difference(*zip(*pairs, strict=True))
    assert gain == 20 / 998
    assert interval == pytest.approx((0.02 - 0.01249, 0.02 + 0.01249), abs=1e-5)


def test_equal_rows_do_not_look_certain():
    gain, (low, high) = paired_difference([True] * 8, [True] * 8)
    assert (gain, low, high) == pytest.approx((0, -0.196, 0.196), abs=1e-3)


def test_verifier_quality_on_a_worked_example():
    quality = verifier_quality([1.0, 0.95, 0.75, 0.25, 0.25], [True, False, True, True, False])
    expected = {"right": 3 / 5, "f1": 2 / 3, "auc": 3.5 / 6, "calibration_error": (0.95 + 0.25 + 0.5) / 5}
    assert quality == pytest.approx(expected)


@given(st.lists(st.tuples(st.sampled_from([0, 0.2, 0.5, 0.9, 1]), st.booleans()), min_size=1))
def test_auc_is_the_share_of_pairs_in_the_right_order(scored):
    wins = [
        (right > wrong) + (right == wrong) / 2
        for (right, is_right), (wrong, is_also_right) in itertools.product(scored, scored)
        if is_right and not is_also_right
    ]
    quality = verifier_quality(*zip(*scored, strict=True))
    assert quality["auc"] == (pytest.approx(sum(wins) / len(wins)) if wins else None)
    json.dumps(quality, allow_nan=False)
