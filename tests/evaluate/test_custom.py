"""`vllm-prism eval` on one's own problems."""

import json

import pytest

from tests.evaluate.support import evaluate, problems_in, saved
from tests.evaluate.test_grading import grade
from tests.helpers import ask, user, written
from vllm_prism import demo

CITIES = ["Rome", "Lisbon", "Oslo"]
TOY = demo.problems(6, 0)


@pytest.fixture
def data(tmp_path):
    return lambda *rows, name="data.json": written(tmp_path / name, json.dumps(rows))


def reply(text):
    return [{"role": "assistant", "content": text}]


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        ({"question": "Which city?", "answer": "Lisbon"}, "The answer is lisbon.", "The answer is Oslo."),
        ({"prompt": "Halve 3.", "Target": 1.5}, r"\boxed{\frac{3}{2}}", "3"),
        ({"prompt": "Is it?", "label": False}, "No, it is not.", "Yes."),
        ({"prompt": "As JSON?", "answer": {"a": [1]}}, '```json\n{"a": [1.0]}\n```', '{"a": 1}'),
        ({"messages": user("How many?") + reply("2 * 3 = 6\n#### 6")}, "So there are 6.", "So there are 2."),
        (
            {"question": "Which?", "choices": CITIES, "answer": "B"},
            "The answer is Lisbon.",
            "The answer is (C).",
        ),
    ],
)
def test_a_reply_is_read_as_what_the_reference_is(data, tmp_path, row, right, wrong):
    problems = problems_in(data(row))
    assert problems[0].conversation[-1]["role"] == "user"
    assert grade(problems, [(0, right), (0, wrong)], None, tmp_path) == [True, False]


@pytest.mark.parametrize(
    ("options", "answers"),
    [
        ({"choices": CITIES}, ["A", "(c)"]),
        ({"choices": CITIES}, [0, 2]),
        ({"options": json.dumps(CITIES)}, ["1", "3"]),
        ({"options": dict(zip("ABC", CITIES, strict=True))}, ["rome", "Oslo"]),
        ({"choices": {"text": CITIES, "label": ["1", "2", "3"]}}, ["1", "3"]),
        (dict(zip("ABCD", [*CITIES, ""], strict=True)), ["A", "C"]),
    ],
)
def test_multiple_choice_in_the_usual_layouts(data, options, answers):
    problems = problems_in(data(*({"question": "Which?", "answer": answer} | options for answer in answers)))
    assert [problem.answer for problem in problems] == ["A", "C"]
    assert problems[0].prompt.startswith("Which?\n\nA. Rome\nB. Lisbon\nC. Oslo\n\n")


def test_an_answer_that_could_name_two_options_is_refused_with_advice_that_works(data):
    path = data({"question": "Which?", "choices": [2, 4, 1], "answer": 2})
    with pytest.raises(ValueError, match=r"line 1.*text \(A\) or --answer-is index-from-0 \(C\) or"):
        problems_in(path)
    for form, letter in (("text", "A"), ("index-from-1", "B"), ("index-from-0", "C")):
        assert problems_in(path, "custom", "--answer-is", form)[0].answer == letter


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"answer": ""}, "its answer is empty"),
        ({"gold": "1"}, "--answer-column"),
        ({"answer": ["a", "b"]}, "its answer is a list"),
        ({"answer": "It was built long ago by people who liked the sea, and left it to us."}, "--grader"),
        ({"answer": "D", "choices": CITIES}, "line 1: the answer 'D' is not the letter of an option"),
        ({"answer": "A", "choices": list(range(11))}, "from 2 to 10 options"),
        ({"answer": "1", "temperature": 1}, "rows of the data set temperature, and so does a method"),
    ],
)
def test_a_problem_that_could_not_be_graded_fairly_is_refused(data, row, cause):
    with pytest.raises(ValueError, match=cause):
        problems_in(data({"question": "Why?"} | row))


def test_shots_stand_between_the_system_prompt_and_the_problem(data):
    solved = [
        {"question": f"{n} + 1?", "answer": f"{n} + 1 = <<{n}+1={n + 1}>>{n + 1}\n#### {n + 1}"}
        for n in range(9)
    ]
    flags = "--system", "Be brief.", "--shots", data(*solved[1:], name="shots.json")
    (problem,) = problems_in(data(solved[0]), "gsm8k", *flags, "--num-shots", 2)
    assert [turn["role"] for turn in problem.messages] == ["system", *["user", "assistant"] * 2, "user"]
    assert problem.messages[2]["content"] == "1 + 1 = 2\nThe answer is \\boxed{2}."
    assert problem.messages[1]["content"] == problem.prompt.replace("0 + 1", "1 + 1")
    with pytest.raises(ValueError, match="shot 2 is problem 1"):
        problems_in(data(solved[2]), "gsm8k", *flags)


def test_of_a_datasets_folder_the_test_split_is_asked_and_the_training_split_shown(data, tmp_path):
    for split in ("train", "test"):
        data({"question": split, "answer": "1"}, name=f"set/main/{split}.json")
    (problem,) = problems_in(tmp_path / "set", "custom", "--shots", tmp_path / "set")
    assert problem.messages == user("train") + reply("1") + user("test")
    data({"question": "test", "answer": "1"}, name="set/socratic/test.json")
    with pytest.raises(ValueError, match=r"several folders; name one, such as .*main"):
        problems_in(tmp_path / "set")


def test_a_rows_conversation_and_settings_reach_the_engine(demo_llm, data, tmp_path):
    rows = [
        {"messages": user(toy["question"]) + reply(toy["answer"]), "seed": seed, "max_tokens": 64}
        for seed, toy in enumerate(TOY)
    ]
    arguments = tmp_path / "out", "--data", data(*rows), "--method", "prism"
    evaluate(demo_llm, *arguments, "--limit", 2)
    correct = evaluate(demo_llm, *arguments)["prism"]["correct"]
    for seed, (toy, record) in enumerate(zip(TOY, saved(tmp_path / "out", "prism"), strict=True)):
        output, found = ask(demo_llm, toy["question"], seed=seed, max_tokens=64)
        assert (record["text"], correct[seed]) == (output.outputs[0].text, found.answer == toy["answer"])
    with pytest.raises(ValueError, match="other data or prompts"):
        evaluate(None, *arguments, "--system", "Be brief.")
    assert evaluate(None, *arguments, "--grader", "operator:ne")["prism"]["accuracy"] == 1


def test_a_grader_decides_and_its_failure_loses_no_answer(demo_llm, data, tmp_path):
    source = (
        "def by_id(reply, row): return row['id'] < 2 and 'boxed' in reply\ndef vague(reply, row): return 0.5"
    )
    graders = written(tmp_path / "own_graders.py", source)
    rows = [{"id": number, "question": toy["question"]} for number, toy in enumerate(TOY[:3])]
    arguments = tmp_path / "out", "--data", data(*rows), "--method", "prism", "--grader"
    with pytest.raises(ValueError, match=r"--grader failed on problem 1.*must return True or False"):
        evaluate(demo_llm, *arguments, f"{graders}:vague")
    assert evaluate(None, *arguments, f"{graders}:by_id")["prism"]["correct"] == [True, True, False]
