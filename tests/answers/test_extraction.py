import time
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_prism.answers.boxes import has_boxed_answer
from vllm_prism.answers.extraction import TASKS, extract_answer
from vllm_prism.answers.voting import vote

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
FUNCTION = "def add(a, b):\n    return a + b"
CAPITALS = "Which is the capital of Portugal?\nA. Porto\nB. Lisbon\nC. Faro"


def shown(text, task, *rest):
    answer = extract_answer(text, task, *rest)
    return answer and answer.text


@pytest.mark.parametrize(
    ("kept", "rest"),
    [
        (r"So \boxed{4}", r" or \boxed{5}"),
        (r"\boxed{\frac{1}{2}}", "}"),
        (r"\boxed{} \boxed{ } \boxed{\text{}} \boxed{7}", "."),
        (r"\boxed{\{1, 2\}}", ""),
        (r"\boxed{a \\}", "}"),
        (r"In \boxed{answer} or \boxed{...}: \fbox{7}", ""),
        (r"<think>\boxed{3}</think>\boxed{4}", ""),
        (r"} \boxed{\boxed{3}}", ""),
        (r"\boxed{\frac{1 \boxed{2}", " never closed"),
    ],
)
def test_a_box_ends_at_its_balanced_brace(kept: str, rest: str) -> None:
    assert has_boxed_answer(kept + rest) and has_boxed_answer(kept)
    assert not has_boxed_answer(kept[:-1]) or kept.endswith("{3}}")


@pytest.mark.parametrize(
    "text", ["", "{4}", r"\boxed{", r"\boxed{}", r"\boxed{\frac{1}{2}", r"\boxed{1\}", r"<think>\boxed{1}"]
)
def test_an_open_or_empty_box_ends_nothing(text: str) -> None:
    assert not has_boxed_answer(text)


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
        (r"\boxed{7!}", "7!"),
        ("The answer is 7!", "7"),
        ("She has 18 dollars left after 3 days.", "18"),
        ("The answer is not 5.", None),
        ("I think the answer is 5, but that is wrong. It's 6.", "6"),
        ("If the answer is 5, we lose. So it takes 6 days.", "6"),
        ("The answer is 4. No, wait: the answer is 5. That answer is correct.", "5"),
        ("### Final Answer\n\n**42 km**, after 3 hours", "42"),
        ("So it costs $18. Check: 18 / 3 = 6.", "18"),
        ("She makes **$18** in 2 days. Hope this helps!", "18"),
        ("The answer is 2 hours 30 minutes.", "2 hours 30 minutes"),
        ("The answer is twenty-one.", "21"),
        ("答案是3万5千。", "35000"),
        ("Die Antwort ist 1.234,50 €.", "1234.5"),
        ("<think>The answer is 3.", None),
        ("I do not know, sorry.", None),
        ("", None),
    ],
)
def test_maths_answers(text: str, answer: str | None) -> None:
    assert shown(text, "math") == answer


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
    assert shown(text, "code") == FUNCTION


@pytest.mark.parametrize(
    ("texts", "task"),
    [
        (["$29.00", "It is 29, in total, then."], "math"),
        (["She sold 72 clips."], "math"),
        (["No idea.", "No idea.", r"\boxed{4}"], "math"),
        (
            [
                "Cats sleep a lot, for they hunt at night.",
                "Cats are known to sleep for most of a day.",
                r"\boxed{4}",
            ],
            "prose",
        ),
        (["B", "(C) Faro"], "choice"),
        (['Here: {"a": 1}'], "json"),
        (["No idea.", "No idea.", "The answer is 4."], "math"),
        ([f"```python\n{FUNCTION}\n```", "Sorry."], "code"),
        ([f"```python\n{FUNCTION}\n```\nSo \\boxed{{3}}."], "math"),
        (["Paris", "Paris.", "42"], "text"),
        (["Apollo 11 landed on the Moon.", "It was Apollo 11."], "prose"),
        (["The capital is Paris. It has 20 districts."], "prose"),
        (["In 1969 people first walked on the Moon."], "prose"),
        (["1. Boil water.\n2. Add pasta.\n3. Drain it."], "prose"),
        (["#### Summary\nCats sleep a lot."], "prose"),
        (["", " "], "prose"),
    ],
)
def test_auto_picks_the_task(texts: list[str], task: str) -> None:
    assert vote(texts).task == task


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("Lisbon", "B"),
        ("The capital of Portugal is Lisbon.", "B"),
        ("Portugal has been governed from Lisbon for centuries. It lies on the Tagus.", "B"),
        ("The correct option is **(c)**.", "C"),
        ("b", "B"),
        ("Option A can be ruled out. So B.", "B"),
        ("A city of that size can't be Porto.", None),
        ("The answer is A and C.", None),
        ("A. Porto is in the north.\nB. Lisbon is large.\nC. Faro is small.", None),
        ("Madrid", None),
    ],
)
def test_choices(text, letter):
    assert shown(text, "choice", CAPITALS) == letter


@pytest.mark.parametrize(
    ("text", "task", "answer"),
    [
        ("The answer is 12", "math", None),
        ("#### 12", "math", None),
        ("<answer>12", "math", None),
        (r"\boxed{12}. Let us check", "math", "12"),
        ("The answer is 12.<|im_end|>Next we", "math", "12"),
        ("Paris", "text", None),
        ("B", "choice", "B"),
        ('{"a": {"b": 1}, "c', "json", None),
        ('{"a": 1}\nThis object', "json", '{"a": 1}'),
        (f"```python\n{FUNCTION}", "code", None),
        (f"```python\n{FUNCTION}\n```\nBetter:\n```python\ndef add(a, b):\n    return a", "code", FUNCTION),
    ],
)
def test_a_text_that_was_cut_off_has_only_a_closed_answer(text, task, answer):
    assert shown(text, task, "", True) == answer


def test_an_unknown_task_is_refused() -> None:
    with pytest.raises(ValueError, match="task must be one of"):
        extract_answer("4", "sums")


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
        *(
            "answer to ",
            "</think>",
            "\nQuestion:",
            '{"a":',
            ": [1] ",
            "def f():\n",
            "SELECT /*",
            "~",
            "*",
            "'",
        ),
        *(
            "1.000",
            "1 ",
            "万",
            r"\text{",
            "(",
            "=",
            "x=1\n",
            r"\boxed{1}, ",
            "\n\n ",
            "var a",
            "A) ",
            "##",
            "\t",
        ),
    ],
)
def test_repetitive_text_is_read_in_linear_time(unit: str) -> None:
    run = unit * (30_000 // len(unit))
    for text in (run, f"\\boxed{{1{run}!}}", f"<answer>1{run}!", f"```sql\n{run}", f"Answer: {run}"):
        start = time.process_time()
        has_boxed_answer(text)
        for task in ("auto", *TASKS):
            extract_answer(text, task, "How many?")
        assert time.process_time() - start < 1.5


@quick
@given(
    st.decimals(-(10**12), 10**12, places=8),
    st.sampled_from([r"\boxed{%s}", "<answer>%s</answer>", "#### %s", "That leaves %s, I think.", "$%s."]),
    st.sampled_from(["f", ",f"]),
)
def test_a_number_keeps_its_exact_value(number: Decimal, frame: str, style: str) -> None:
    assert extract_answer(frame % format(number, style), "math").value == Fraction(number)


@quick
@given(st.lists(st.sampled_from([r"\boxed{", "{", "}", r"\}", "\\", " ", "1"])).map("".join))
def test_cutting_at_the_box_keeps_the_box(text: str) -> None:
    """The search bisects on this."""
    found = [has_boxed_answer(text[:length]) for length in range(len(text) + 1)]
    assert found == sorted(found)
