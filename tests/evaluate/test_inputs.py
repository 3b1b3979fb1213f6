"""What `vllm-prism eval` makes of its flags and data files. No engine is started."""

import gzip
import json
import os
import subprocess
import sys

import pytest

from tests.evaluate.support import problems_in
from vllm_prism.cli import main
from vllm_prism.config.settings import Settings
from vllm_prism.evaluate.methods import plan_methods

ROWS = [
    {"question": "A café sells 40 rolls a day. How many in 30 days?", "answer": "40 * 30 = 1200\n#### 1,200"},
    {"question": "It was 3 degrees\u2028and fell by 5. What is it now?", "answer": -2},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def plan(specs=(), sweeps=(), **flags):
    return {method.name: method.settings for method in plan_methods(specs, sweeps, flags, {})}


def test_default_methods_are_the_papers_the_default_search_and_greedy():
    assert plan() == {
        "greedy": {"sampler": "plain", "temperature": 0},
        "one-sample": {"sampler": "plain"},
        "best-of-16": {"initial_width": 16, "final_width": 16},
        "prism": {},
        "prism-k2": {"final_width": 2},
        "prism-k4": {"final_width": 4},
        "prism-k8": {"final_width": 8},
    }


def test_flags_reach_every_method_that_leaves_them_open():
    flags = {"cache": "exact", "temperature": 0.9, "initial_width": 32}
    assert plan(["greedy", "prism-k4", "mine:cache=shared"], **flags) == {
        "greedy": {"sampler": "plain", "temperature": 0, "cache": "exact"},
        "prism-k4": flags | {"final_width": 4},
        "mine": flags | {"cache": "shared"},
    }


def test_sweeps_make_a_grid():
    assert plan(sweeps=["window=[0.1,0.6],[0.4,0.9]", "remask-count=0,2"]) == {
        "prism:window=[0.1,0.6],remask_count=0": {"window": (0.1, 0.6), "remask_count": 0},
        "prism:window=[0.1,0.6],remask_count=2": {"window": (0.1, 0.6), "remask_count": 2},
        "prism:window=[0.4,0.9],remask_count=0": {"window": (0.4, 0.9), "remask_count": 0},
        "prism:window=[0.4,0.9],remask_count=2": {"window": (0.4, 0.9), "remask_count": 2},
    }


def test_a_sweep_leaves_alone_a_method_that_sets_it():
    names = ["greedy", "prism-k2", "mine:final_width=3", "mine:final_width=5"]
    assert list(plan(["greedy", "prism-k2", "mine:decay=2"], ["final_width=3,5"])) == names


def test_a_quoted_value_keeps_its_commas():
    assert plan(['mine:verifier_prompt="Right, or not: {answer}?\\n",decay=2']) == {
        "mine": {"verifier_prompt": "Right, or not: {answer}?\n", "decay": 2}
    }


@pytest.mark.parametrize("setting", [n for n, value in Settings().model_dump().items() if value is not None])
def test_every_setting_can_be_swept(setting):
    value = getattr(Settings(), setting)
    assert list(plan(sweeps=[f"{setting}={json.dumps(value)}"]).values()) == [{setting: value}]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--limit 0", "--limit must be at least 1"),
        ("--list-length 2", "list_length must be from"),
        ("--method prsim", "expected greedy, one-sample"),
        ("--method a:decya=2", "method a: decya: no such setting; did you mean decay?"),
        ("--method a:window=0.1,0.6", "Write a pair as window=[0.1,0.6]"),
        ("--method a:window=[0.1,0.6", "not closed"),
        ("--method a:decay=2,decay=3", "the setting decay is given twice"),
        ("--method greedy --method greedy", "the method greedy is given twice"),
        ("--method prism-k32", "can't be above initial_width"),
        ("--sweep cache=exact,fast", "method prism:cache=fast: cache:"),
        ("--sweep cache=exact,", "empty item"),
        ("--sweep verifier=self,external", "needs --prism-verifier-fn"),
        ("--method greedy --sweep final_width=2,4", "--sweep final_width would change nothing"),
        ("--method prism-k2 --prism-final-width 4", "--prism-final-width would change nothing"),
        ("--prism-decay 2 --sweep decay=3,4", "--prism-decay would change nothing"),
        ("--prism-question why", "each problem has its own"),
        ("--baseline best", "--baseline best is not among the methods: greedy"),
        ("--code-seconds 3", "--code-seconds is for code tasks"),
        ("--data absent.jsonl", "absent.jsonl does not exist"),
        ("--task custom", "or your own problems with --data"),
        ("--column question", "--column is for a file"),
        ("--num-shots 2", "--num-shots needs --shots"),
        ("--grader absent.py:grade", "there is no such file"),
        ("--grader os:getcwd", "can't be called as grade(reply, row)"),
        ("--task gsm8k --data absent.jsonl --seed 1", "use --prism-seed"),
        ("--task demo-sums --list-length 9", "--list-length is for --task demo"),
        ("--task mbpp --data absent.jsonl", "Pass --allow-code-execution"),
        ("--task mbpp --allow-code-execution --code-seconds nan", "--code-seconds must be above 0"),
        ("--task mbpp --allow-code-execution --code-megabytes 1", "even a trivial program can't run"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(arguments, cause, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["eval", str(tmp_path), "--task", "demo", "--out", str(out), *arguments.split()]) == 2
    assert cause in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.jsonl", LINES.encode()),
        ("windows.jsonl", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("array.json", json.dumps(ROWS).encode()),
        (
            "table.csv",
            (
                "Quiz\nQuestion;Answer\n"
                + "".join('"{question}";"{answer}"\n'.format_map(row) for row in ROWS)
            ).encode(),
        ),
        ("zipped.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_data_files_are_read(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    problems = problems_in(tmp_path / name, "gsm8k")
    assert [problem.answer for problem in problems] == ["1200", "-2"]
    assert [problem.prompt.split("\n")[0] for problem in problems] == [row["question"] for row in ROWS]


def test_parquet_is_read_as_the_hub_stores_it(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    row = {"task_id": 11, "text": "Double it.", "test_list": ["assert f(2) == 4"], "test_setup_code": ""}
    parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "test.parquet")
    [problem] = problems_in(tmp_path / "test.parquet", "mbpp")
    assert problem.tests == "assert f(2) == 4"
    assert problem.prompt.startswith("Double it.") and problem.tests in problem.prompt


def test_hub_data_comes_from_the_hubs_cache_when_offline(tmp_path):
    dataset, commit = tmp_path / "hub" / "datasets--HuggingFaceH4--MATH-500", "0" * 40
    for path, text in (("refs/main", commit), (f"snapshots/{commit}/test.jsonl", '{"problem": "1 + 1?"}')):
        (dataset / path).parent.mkdir(parents=True)
        (dataset / path).write_text(text)
    for task, cause in (("math500", "test.jsonl line 1: field 'answer'"), ("gsm8k", "a copy with --data")):
        run = subprocess.run(
            [sys.executable, "-m", "vllm_prism.cli", "eval", tmp_path, "--task", task, "--out", tmp_path],
            env=os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
        )
        assert run.returncode == 2 and cause in run.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "has no problems"),
        (LINES.encode() + b'{"question": "Why', "line 3 is not a JSON object"),
        (b'{"problem": "1 + 1?", "answer": "2"}', "no column named 'question'; found 'problem', 'answer'"),
        (b'{"question": "1 + 1?"}', "field 'answer': --task gsm8k needs it"),
        (b'{"question": " ", "answer": "2"}', "line 1: the prompt is empty"),
        (b'{"question": "1 + 1?", "answer": null}', "field 'answer'"),
        (b'{"question": "1 + 1?", "answer": "1 + 1 is 2"}', "end with #### and a number"),
        (LINES.encode("utf-16"), "--encoding utf-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_data_file_is_refused_with_its_cause(content, cause, tmp_path):
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        problems_in(tmp_path / "data.jsonl", "gsm8k")


def test_tests_that_no_reply_could_pass_are_refused(tmp_path):
    row = {"text": "Double it.", "test_list": ["assert\N{NO-BREAK SPACE}f(2) == 4"]}
    (tmp_path / "data.jsonl").write_text(json.dumps(row))
    with pytest.raises(ValueError, match="line 1: field 'test_list': it is not Python"):
        problems_in(tmp_path / "data.jsonl", "mbpp")
