import dataclasses
import json
import math
import queue
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_prism.answers import equality, symbolic
from vllm_prism.answers.extraction import TASKS, Reader
from vllm_prism.answers.values import read_value
from vllm_prism.answers.voting import METHODS, Ballots, vote

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
ROOT = Path(__file__).parents[2]
ROOTS_OF_EIGHT = (r"\sqrt{8}", r"2\sqrt{2}", r"\frac{4}{\sqrt{2}}")
HOSTILE = {
    "tower": "9^{9^{9^{9}}}",
    "exponent": "1E999999999",
    "digits": "7" * 10_000,
    "nesting": "(" * 190 + "x" + ")" * 190,
    "factorial": "(10^{9})!",
    "sum": r"\sum_{k=1}^{10^9} \sin(k^k)",
    "expansion": "(x+y+z+1)^{900} = (x+y+z+2)^{900}",
}


def needs_helper(texts, task):
    return Ballots(Reader(task, ""), texts, [None] * len(texts)).need_helper()


def same_answer(first, second):
    return equality.same_answer(read_value(first), read_value(second))


def boxed(*answers: str) -> list[str]:
    return [rf"So \boxed{{{answer}}}" for answer in answers]


def run_python(source: str) -> str:
    command = [sys.executable, "-c", source]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=90, check=True).stdout


@pytest.fixture
def helper() -> subprocess.Popen[bytes]:
    assert same_answer("x + 1", "1 + x")
    assert symbolic._helper.process
    return symbolic._helper.process


@pytest.mark.parametrize("task", ["auto", "math"])
def test_spellings_of_a_number_pool_their_votes(task: str) -> None:
    texts = ["$29.00", "29.", "It is 29, in total, then.", "30", "30"]
    result = vote(texts, task=task)
    assert (result.index, result.answer, result.votes, result.agreement) == (0, "29", {"29": 3, "30": 2}, 0.6)
    assert not needs_helper(texts, task)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("1,000", "1000"),
        ("1/2", "0.5"),
        (r"\dfrac12", ".50"),
        (r"-\frac{1}{2}", r"\frac{1}{-2}"),
        ("1.5 million", "1.5e6"),
        (r"10\%", "10"),
        (r"\text{(B)}", "B"),
        (r"\text{East}", "east"),
        (r"\sqrt{8}", r"2\sqrt2"),
        ("(x+1)^2", "x^2 + 2x + 1"),
        (r"1\frac{1}{2}", "1.5"),
        (r"2 \times 10^{-7}", "0.0000002"),
        ("x = 5", "5"),
        ("1, -2", "-2, 1"),
        ("60 miles per hour", "60 mph"),
        ("12 square feet", r"12\text{ ft}^2"),
        ("$18", "18 dollars a day"),
        (r"90^\circ", "90 degrees"),
        (r"2\sqrt{3}\text{ cm}", "sqrt(12)"),
        ("July 20, 1969", "1969-07-20"),
        ("3 p.m.", "15:00"),
        ("Yes", "yes, it is"),
        ("$5 profit", "5 dollars"),
        ("3 red balls", "3 balls"),
        ("B. oxygen", "(B)"),
        (r"(0.5, \pi)", r"\left(\frac12, \pi\right)"),
    ],
)
def test_equal_answers(first: str, second: str) -> None:
    assert same_answer(first, second)
    assert same_answer(second, first)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("0.0000001", "0.0000002"),
        ("x = 0.0000001", "x = 0.0000002"),
        ("10000000000000000001", "10000000000000000000"),
        ("0.333333", "1/3"),
        ("2 million", "2"),
        (r"2\pi", "2"),
        ("2 x", "2"),
        (r"3 \text{ PM}", r"3 \text{ AM}"),
        ("east", "seat"),
        ("(1, 2)", "(2, 1)"),
        ("(3, 4]", "(3, 4)"),
        ("x = 3", "y = 3"),
        ("1/0", "2/0"),
        (r"(10^{-40}, 1)", r"(2 \times 10^{-40}, 1)"),
        (r"\pi \times 10^{-40}", r"\pi \times 10^{-41}"),
        (r"\sqrt{2}\text{ cm}", r"\sqrt{2}\text{ km}"),
        ("5 apples", "5 oranges"),
        ("5 m", "5 m^2"),
        ("3-5", "4-6"),
        ("CO2", "C2O"),
        ("10% increase", "10% decrease"),
        ("$5 profit", "$5 loss"),
        ("44 BC", "44 AD"),
        ("5 miles north", "5 miles south"),
        ("3 red balls", "3 blue balls"),
        ("3:00 PM EST", "3:00 PM PST"),
        ("5 Mb", "5 MB"),
        ("101_2", "101_3"),
        ("X + 1", "x + 1"),
        ("C. elegans", "C. difficile"),
        ("Monday at 3 pm", "3"),
        ("3 or 4", "3"),
        ("more than 5", "5"),
        ("Apollo 11", "Luna 11"),
        ("J. Smith", "J. Jones"),
        ("", ""),
    ],
)
def test_different_answers(first: str, second: str) -> None:
    assert not same_answer(first, second)
    assert not same_answer(second, first)


def test_no_answer_bridges_two_groups() -> None:
    assert vote(boxed(r"10\%", "10", "0.1")).votes == {"10": 2, "0.1": 1}
    assert len(vote(boxed("x = 3", "y = 3", "z = 3")).votes) == 3


@pytest.mark.parametrize(
    ("method", "ranking", "votes"),
    [
        ("majority", [1, 0, 2, 3, 4, 5, 6], {"1": 3, "2": 2, "3": 1}),
        ("weighted", [3, 4, 5, 1, 0, 2, 6], {"2": 1.0, "3": 0.75, "1": 0.5}),
        ("best", [5, 3, 4, 1, 0, 2, 6], {"3": 1, "2": 2, "1": 3}),
    ],
)
def test_methods(method: str, ranking: list[int], votes: dict[str, float]) -> None:
    result = vote([*boxed(*"111223"), "No idea."], [0.125, 0.25, 0.125, 0.5, 0.5, 0.75, 1], method=method)
    assert (result.ranking, list(result.votes.items())) == (ranking, list(votes.items()))


def test_ties_go_to_the_best_score_then_the_earliest() -> None:
    assert vote(boxed(*"1212"), [0.1, 0.2, 0.3, 0.4]).index == 3
    assert vote(boxed(*"123"), [0.1, 0.9, 0.9]).index == 1
    assert vote(boxed(*"123")).index == 0


def test_a_vote_without_answers_or_weight_still_ends() -> None:
    result = vote(["Hmm.", "Well."], [0.2, 0.8], "math")
    assert (result.index, result.answer, result.votes, result.agreement) == (1, None, {}, 0)
    assert vote(boxed(*"12"), [0, 0], method="weighted").agreement == 0.5


def test_auto_compares_every_part_of_an_answer() -> None:
    texts = [rf"(a) \boxed{{{a}}} (b) \boxed{{{b}}}" for a, b in [("1", "9"), ("0.5", "9"), ("1/2", "9.0")]]
    assert vote(texts).votes == {"0.5; 9": 2, "1; 9": 1}
    roots = [r"\boxed{2} and \boxed{3}", r"\boxed{1} and \boxed{3}", r"\boxed{3, 2}"]
    assert vote(roots).groups == [[0, 2], [1]]


def test_auto_takes_a_rare_second_box_as_a_correction() -> None:
    assert vote([r"\boxed{5}, no, \boxed{7}", r"\boxed{7} so \boxed{7}", r"\boxed{5}"]).votes == {
        "7": 2,
        "5": 1,
    }


def test_short_text_pools_by_its_normal_form() -> None:
    assert vote(["Lyon", "The answer is Paris.", "**paris**", "", "", ""]).votes == {"Paris": 2, "Lyon": 1}
    assert len(vote(["C", "C++", "C#", "-5", "5", ".5"], task="text").votes) == 6


def test_code_pools_by_its_syntax_tree() -> None:
    texts = [
        "def f(x):\n    return x - 1",
        "```python\ndef f(x):\n    return (x+1)  # next\n```",
        'def f(x):\n  """The next."""\n  return x + 1',
    ]
    assert vote(texts).ranking == [1, 2, 0]


@pytest.mark.parametrize("task", ["auto", "code"])
@pytest.mark.parametrize("broken", ["    x +", "Sorry", "    # to do"])
def test_code_that_parses_after_its_prefix_wins(task: str, broken: str) -> None:
    prefix = 'def f(x):\n    """Add one."""\n    for _ in range(1):\n'
    assert vote([broken, broken, "        x += 1\n    return x"], [1, 1, 0], task, prefix=prefix).index == 2


@pytest.mark.parametrize(
    "code",
    ["(" * 5000, "-" * 40_000 + "1", "1+" * 20_000 + "1", "x = " + "7" * 10_000, "x\0", "x = '\ud800'"],
    ids=["brackets", "signs", "sum", "digits", "null", "surrogate"],
)
def test_hostile_code_loses(code: str) -> None:
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(vote, [code, "x = 1"], task="code").result(timeout=5).index == 1


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_answer_spoils_nothing(name: str, helper: subprocess.Popen[bytes]) -> None:
    result = vote(boxed(HOSTILE[name], r"\sqrt{8}", r"2\sqrt{2}", "3"))
    assert result.ranking == [1, 2, 0, 3]
    assert symbolic._helper.process is helper
    assert helper.poll() is None


@pytest.mark.usefixtures("helper")
def test_a_vote_that_runs_out_of_time_compares_as_text_and_says_so(monkeypatch: pytest.MonkeyPatch) -> None:
    slow = [HOSTILE["sum"] + f"+{number}" for number in (1, 2, 3, 4, 5, 6, 6)]
    children, fork = [], symbolic._helper.fork
    monkeypatch.setattr(symbolic._helper, "fork", lambda: children.append(None) or fork())
    result = vote(boxed(*slow))
    assert result.index == 5 and "took too long" in result.notes[0]
    assert len(children) == math.ceil(symbolic.SECONDS_PER_VOTE / symbolic.SECONDS_PER_QUESTION)
    assert same_answer(slow[0], "2") is None


def test_a_vote_that_waits_for_a_processor_is_the_same_and_delays_no_other(
    helper: subprocess.Popen[bytes], monkeypatch: pytest.MonkeyPatch
) -> None:
    texts, fork, stopped = boxed("3", "3", *ROOTS_OF_EIGHT), symbolic._helper.fork, queue.Queue()

    def fork_and_stop():
        monkeypatch.undo()
        connection = fork()
        child = max(psutil.Process(helper.pid).children(), key=lambda child: (child.create_time(), child.pid))
        child.suspend()
        stopped.put(child)
        return connection

    monkeypatch.setattr(symbolic._helper, "fork", fork_and_stop)
    with ThreadPoolExecutor(1) as pool:
        starved = pool.submit(vote, texts)
        child = stopped.get(timeout=60)
        try:
            assert vote(texts).index == 2
            time.sleep(2 * symbolic.SECONDS_PER_VOTE)
            assert not starved.done()
        finally:
            child.resume()
        assert (starved.result().index, starved.result().notes) == (2, [])


@pytest.mark.usefixtures("helper")
def test_many_votes_at_once_agree() -> None:
    with ThreadPoolExecutor(32) as pool:
        results = pool.map(vote, [boxed("3", "3", *ROOTS_OF_EIGHT)] * 32)
    assert {(result.answer, *result.notes) for result in results} == {(r"\sqrt{8}",)}


@pytest.mark.parametrize("frame", ["%s", r"\text{%s}", r"\operatorname{%s}(1)", r"\sin(\text{%s})", "x_{%s}"])
def test_answers_are_never_run_as_python(frame: str, tmp_path: Path) -> None:
    trace = tmp_path / "ran"
    vote(boxed(frame % f"open('{trace}','w')", "x + 1"))
    assert not trace.exists()


def test_a_dead_helper_is_replaced(helper: subprocess.Popen[bytes]) -> None:
    helper.kill()
    helper.wait()
    assert same_answer("x + 1", "1 + x")


def test_a_cold_vote_works_in_a_daemon_and_its_helper_dies_with_it() -> None:
    # The helper inherits the script's stderr, so this returns only once the helper has exited too.
    pooled, imported = json.loads(
        run_python("""
import json, multiprocessing, os, sys
from vllm_prism.answers import equality, values

def work():
    pooled = equality.same_answer(*map(values.read_value, ("x + 1", "1 + x")))
    imported = [name for name in ("sympy", "math_verify", "torch", "vllm") if name in sys.modules]
    print(json.dumps([pooled, imported]), flush=True)
    os.kill(os.getpid(), 9)

child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
child.start()
child.join()
""")
    )
    assert pooled
    assert not imported


def test_only_differing_expressions_need_the_helper() -> None:
    assert needs_helper(boxed("x + 1", "2"), "auto")
    assert not needs_helper(boxed("x + 1", "x+1", "even"), "auto")
    assert not needs_helper(boxed("1/2", "0.5", r"\frac{1}{3}"), "math")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"texts": []}, ValueError, "texts is empty"),
        ({"texts": "42"}, TypeError, "list of strings"),
        ({"texts": ["1", None]}, TypeError, r"texts\[1\]"),
        ({"scores": [1]}, ValueError, "1 entries for 2 texts"),
        ({"scores": [1, float("nan")]}, ValueError, "finite"),
        ({"scores": "math"}, TypeError, "list of numbers"),
        ({"scores": [1, -1], "method": "weighted"}, ValueError, "negative"),
        ({"task": "maths"}, ValueError, "task must be one of"),
        ({"method": "mean"}, ValueError, "method must be one of"),
        ({"prefix": None}, TypeError, "prefix"),
        ({"finish_reasons": ["stop"]}, ValueError, "each of the 2 texts"),
        ({"answer_pattern": "("}, ValueError, "answer_pattern: it is not a regular expression"),
        ({"answer_pattern": "(?:a{9999}){9999}"}, ValueError, "repeats multiply"),
    ],
)
def test_bad_input_is_refused(arguments: dict[str, Any], error: type[Exception], message: str) -> None:
    with pytest.raises(error, match=message):
        vote(**{"texts": ["1", "2"], **arguments})


FRAGMENTS = [
    r"\boxed{",
    "}",
    "<answer>",
    "</answer>",
    "####",
    " MİO",
    "fİve",
    "```\n",
    "def f():",
    r"\frac",
    *"10e-/.,$ \n٣²",
]
candidates = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join) | st.text(max_size=20)


@quick
@given(
    st.lists(st.tuples(candidates, st.floats(0, 1)), min_size=1, max_size=5),
    st.sampled_from(["auto", *TASKS]),
    st.sampled_from(METHODS),
)
def test_any_vote_is_consistent_and_plain(scored: list[tuple[str, float]], task: str, method: str) -> None:
    texts, scores = zip(*scored, strict=True)
    result = vote(texts, scores, task, method=method)
    json.dumps(dataclasses.asdict(result), allow_nan=False, ensure_ascii=False).encode()
    assert sorted(result.ranking) == list(range(len(texts)))
    assert result.answer == result.answers[result.index] == next(iter(result.votes), None)
    assert (result.answer is None) == (not any(result.answers))
    assert 0 <= result.agreement <= 1
    if method != "weighted":
        assert sum(result.votes.values()) == sum(map(bool, result.answers))


@quick
@given(
    st.permutations(range(6)),
    st.lists(st.sampled_from(["1", "1.0", "2", "4/2", "3"]), min_size=6, max_size=6),
)
def test_distinct_scores_make_the_order_irrelevant(order: list[int], answers: list[str]) -> None:
    shuffled = vote([answers[index] for index in order], order)
    assert order[shuffled.index] == vote(answers, range(6)).index
