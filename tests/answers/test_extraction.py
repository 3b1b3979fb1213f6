import time
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_prism.answers.extraction import TASKS, box_end, detect_task, extract_answer, number_value

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
FUNCTION = "def add(a, b):\n    return a + b"


@pytest.mark.parametrize(
    ("kept", "rest"),
    [
        (r"So \boxed{4}", r" or \boxed{5}"),
        (r"\boxed{\frac{1}{2}}", "}"),
        (r"\boxed{} \boxed{ } \boxed{\text{}} \boxed{7}", "."),
        (r"\boxed{\{1, 2\}}", ""),
        (r"\boxed{a \\}", "}"),
        (r"} \boxed{\boxed{3}}", ""),
        (r"\boxed{\frac{1 \boxed{2}", " never closed"),
    ],
)
def test_a_box_ends_at_its_balanced_brace(kept: str, rest: str) -> None:
    assert box_end(kept + rest) == len(kept)


@pytest.mark.parametrize("text", ["", "{4}", r"\boxed{", r"\boxed{}", r"\boxed{\frac{1}{2}", r"\boxed{1\}"])
def test_an_open_or_empty_box_ends_nothing(text: str) -> None:
    assert box_end(text) is None


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (r"\boxed{3}, no: \boxed{4}. <answer>5</answer> #### 6", "4"),
        ("<answer>5 books</answer>\n#### 6", "5"),
        ("<answer>x + 1</answer>", "x + 1"),
        ("<answer>She has 12 left over.</answer> 3", "12"),
        ("<answer>\n\\boxed{36>", "36"),
        ("It is 9.\n<answer>\n\\boxed{}\n</answer>", "9"),
        ("#### 1,000\n\nQuestion 2", "1000"),
        ("#### Step 1\nWe get 8.", "8"),
        (r"\boxed{\$1{,}250.50}", "1250.5"),
        (r"\boxed{18 \text{ dollars}}", "18"),
        (r"\boxed{90^\circ}", "90"),
        (r"\boxed{\text{Evelyn}}", "Evelyn"),
        (r"\boxed{\left( 3, \pi \right)}", r"( 3, \pi )"),
        ("It is 29, in total, then.", "29"),
        ("She loses -$5.", "-5"),
        ("Compute 16-3", "3"),
        ("The primes are 2,3,5", "5"),
        ("The area is 12 cm^2 of H2O.", "12"),
        ("About 3/4 of it", "3/4"),
        (r"This gives $\frac{1}{4}$.", r"\frac{1}{4}"),
        (r"Thus \( c = 2\sqrt{3} \).", r"2\sqrt{3}"),
        ("I do not know, sorry.", None),
        ("", None),
    ],
)
def test_maths_answers(text: str, answer: str | None) -> None:
    assert extract_answer(text, "math") == answer


@pytest.mark.parametrize(
    "text",
    [
        FUNCTION,
        f"Here:\n```python\n{FUNCTION}\n```\nUse it:\n```python\nadd(1, 2)\n```",
        f"```sh\npip install x\n```\n```\n{FUNCTION}\n```",
        f"Here:\n```python\n{FUNCTION}\n",
        f"```python\n{FUNCTION}\n``` That is all.",
        f"{FUNCTION}\n```\nThis adds them.",
        f"<answer>\n{FUNCTION}\n</answer>",
        f"<answer>\n```python\n{FUNCTION}\n```</answer>",
    ],
)
def test_code_answers(text: str) -> None:
    assert extract_answer(text, "code") == FUNCTION


@pytest.mark.parametrize(
    ("texts", "task"),
    [
        (["$29.00", "It is 29, in total, then."], "math"),
        (["She sold 72 clips."], "math"),
        (["No idea.", "No idea.", r"\boxed{4}"], "math"),
        (["No idea.", "No idea.", "The answer is 4."], "math"),
        ([f"```python\n{FUNCTION}\n```", "Sorry."], "code"),
        ([f"```python\n{FUNCTION}\n```\nSo \\boxed{{3}}."], "math"),
        (["Paris", "Paris.", "42"], "text"),
        (["Apollo 11 landed on the Moon.", "It was Apollo 11."], "text"),
        (["The capital is Paris. It has 20 districts."], "text"),
        (["In 1969 people first walked on the Moon."], "text"),
        (["1. Boil water.\n2. Add pasta.\n3. Drain it."], "text"),
        (["#### Summary\nCats sleep a lot."], "text"),
        (["", " "], "text"),
    ],
)
def test_auto_picks_the_task(texts: list[str], task: str) -> None:
    assert detect_task(texts) == task


def test_an_unknown_task_is_refused() -> None:
    with pytest.raises(ValueError, match="task must be one of"):
        extract_answer("4", "auto")


@pytest.mark.parametrize(
    "unit",
    [
        *"9{\\ $`a#.\n",
        r"\boxed{",
        r"\boxed{ }",
        "1,000",
        "<answer>",
        "```\n",
        r"\(",
        r"\\[",
        r"\frac{1",
        "Ab ",
        "answer: ",
    ],
)
def test_repetitive_text_is_read_in_linear_time(unit: str) -> None:
    run = unit * (30_000 // len(unit))
    start = time.process_time()
    for text in (run, f"\\boxed{{1{run}!}}", f"<answer>1{run}!"):
        box_end(text)
        detect_task([text])
        for task in TASKS:
            extract_answer(text, task)
    assert time.process_time() - start < 1.5


@quick
@given(
    st.decimals(-(10**12), 10**12, places=8),
    st.sampled_from([r"\boxed{%s}", "<answer>%s</answer>", "#### %s", "That leaves %s, I think.", "$%s."]),
    st.sampled_from(["f", ",f"]),
)
def test_a_number_keeps_its_exact_value(number: Decimal, frame: str, style: str) -> None:
    assert number_value(extract_answer(frame % format(number, style), "math") or "") == Fraction(number)


@quick
@given(st.lists(st.sampled_from([r"\boxed{", "{", "}", r"\}", "\\", " ", "1"])).map("".join))
def test_cutting_at_the_box_keeps_the_box(text: str) -> None:
    if (end := box_end(text)) is not None:
        assert text[end - 1] == "}"
        assert box_end(text[:end]) == end
