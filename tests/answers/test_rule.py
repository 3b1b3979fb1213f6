"""The vote's rule: pool only what the texts clearly give, and otherwise let the verifier decide.

The votes in the .jsonl files beside this one were written after public bug reports, and are model-labelled.
"""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_prism import vote

VOTES = [
    json.loads(line)
    for file in sorted(Path(__file__).parent.glob("*.jsonl"))
    for line in file.read_bytes().splitlines()
]
FRAMES = st.sampled_from([r"So \boxed{%s}.", "<answer>%s</answer>", "#### %s", "The answer is %s.", "%s"])
UNITS = [
    "km",
    "mm",
    "m",
    "kg",
    "mg",
    "m/s",
    "km/h",
    "cm^2",
    "cm^3",
    "hours",
    "%",
    "°C",
    "°F",
    "euros",
    "cats",
]
ESSAYS = [
    "The war ended in 1945, and 2 blocs faced each other.",
    "After 1945 the map of Europe was redrawn. There were 2 camps.",
    "Peace came slowly to a divided continent, split in 2.",
]


@st.composite
def numbers(draw):
    digits, exponent = draw(st.integers(-20, 20)), draw(st.sampled_from([-40, -39, -3, -1, 0, 1, 3, 30]))
    spellings = [f"{digits}e{exponent}", rf"{digits} \times 10^{{{exponent}}}"]
    spellings.append(f"{digits * 10**exponent:,}" if exponent >= 0 else f"{digits}/{10**-exponent}")
    return digits * 10 ** (exponent + 40), draw(st.sampled_from(spellings))


@st.composite
def quantities(draw):
    quantity = draw(st.integers(1, 2)), draw(st.sampled_from(UNITS))
    return quantity, "{} {}".format(*quantity)


@st.composite
def dates(draw):
    date = draw(st.dates()).replace(day=draw(st.integers(1, 3)), year=draw(st.integers(2019, 2020)))
    return date, date.strftime(draw(st.sampled_from(["%Y-%m-%d", "%B %d, %Y", "%d %b %Y"])))


@pytest.mark.parametrize("case", VOTES, ids=[case["kind"] for case in VOTES])
def test_reported_faults(case):
    assert vote(case["texts"], case["scores"]).index in case["right"]


@pytest.mark.parametrize("answers", [numbers(), quantities(), dates()], ids=["numbers", "units", "dates"])
@given(data=st.data())
def test_answers_pool_if_and_only_if_they_are_equal(answers, data):
    values, spellings = zip(*data.draw(st.lists(answers, min_size=2, max_size=8)), strict=True)
    groups = vote([data.draw(FRAMES) % spelling for spelling in spellings]).groups
    assert sorted(groups) == sorted(
        [i for i, own in enumerate(values) if own == value] for value in set(values)
    )


scalars = st.sampled_from([None, True, False, 0, 1, 0.5, 10**20, 10**20 + 1, "1", "a", "A", ""])
keys = st.sampled_from(["a", "answer", "b"])
members = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner), max_leaves=3
)


@given(st.lists(st.dictionaries(keys, members), min_size=2, max_size=6), st.data())
def test_json_pools_if_and_only_if_it_is_equal(objects, data):
    frames = st.sampled_from(["%s", "Here it is:\n```json\n%s\n```", "Result: %s\nAnything else?"])
    texts = [
        data.draw(frames) % json.dumps(own, indent=data.draw(st.sampled_from([None, 2]))) for own in objects
    ]
    values = [json.dumps(own, sort_keys=True) for own in objects]
    expected = [[i for i, own in enumerate(values) if own == value] for value in set(values)]
    assert sorted(vote(texts).groups) == sorted(expected)


def test_a_stray_number_is_no_agreement():
    result = vote(ESSAYS, [0.2, 0.3, 0.9], prefix="Describe Europe after the war.")
    assert (result.task, result.index, result.agreement) == ("prose", 2, 1 / 3)
    cut_off = vote(["We need two that make 41"] * 8, task="math", finish_reasons=["length"] * 8)
    assert (cut_off.answer, cut_off.agreement) == (None, 0)


def test_the_question_tells_whether_a_number_is_the_answer():
    texts = [
        "The war ended in 1944.",
        "It was over in 1945, at long last.",
        "The war came to an end in 1945.",
    ]
    assert vote(texts, prefix="In what year did the war end?").votes == {"1945": 2, "1944": 1}
    assert vote(texts, prefix="Write a line about the war.").task == "prose"


def test_in_prose_a_finished_text_beats_one_that_was_cut_off_unless_it_is_a_stub():
    assert vote(ESSAYS, [0.9, 0.8, 0.3], finish_reasons=["length", "length", "stop"]).index == 2
    assert (
        vote([*ESSAYS[:2], "Sure!"], [0.8, 0.9, 0.3], finish_reasons=["length", "length", "stop"]).index == 1
    )


def test_a_refusal_wins_in_prose_only_on_its_score():
    texts = ["I'm sorry, I can't help with that."] * 3 + ESSAYS[:1]
    assert [vote(texts, scores).index for scores in (None, [0.9, 0.9, 0.9, 0.1])] == [3, 0]


def test_units_are_shown_only_to_tell_answers_apart():
    assert vote(["7 km", "7 mm", "7 km", "7", "5 km"]).votes == {"7 km": 3, "7 mm": 1, "5": 1}


def test_a_pattern_outranks_all_else():
    texts = [r"Verdict=1 \boxed{9}", "Verdict=1, no: Verdict=2.0", "Verdict=2", "Verdict=1"]
    reasons = ["stop", "stop", "stop", "length"]
    result = vote(texts, answer_pattern=r"Verdict=([\d.]+)", finish_reasons=reasons)
    assert result.answers == ["1", "2", "2", None]


def test_a_pattern_that_backtracks_without_end_is_given_up():
    result = vote(["a" * 60 + "! The answer is 4."] * 50, answer_pattern="(a|aa)+$")
    assert result.answer == "4" and "answer_pattern took too long" in result.notes[0]


@pytest.mark.parametrize(
    ("language", "first", "same", "other"),
    [
        (
            "sql",
            "SELECT a FROM t WHERE b = 'x';",
            "select a -- one\nfrom t where b='x'",
            "SELECT a FROM t WHERE b = 'X'",
        ),
        ("bash", "rm -r /tmp/x", "# Clean up\nrm  -r /tmp/x", "rm -r /tmp /x"),
        ("js", "f(a + b);", "f(a+b); // sum", "f(a - b);"),
        ("js", r"f(/\//, 'a')", r"f(/\//,'a')", r"f(/\//, 'b')"),
        ("json", '{"a": 1}\n{"a": 2}', '{"a":1}\n{"a":2}', '{"a": 3}\n{"a": 2}'),
        ("yaml", "a:\n  b: 1", "a:\n  b: 1  \n", "a:\nb: 1"),
        (
            "python",
            "N = 1\ndef f(): return N",
            "N = 1\nM = 2\ndef f():\n  return N",
            "N = True\ndef f(): return N",
        ),
    ],
)
def test_code_is_compared_in_its_own_language(language, first, same, other):
    assert vote([f"```{language}\n{code}\n```" for code in (other, first, same)]).groups == [[1, 2], [0]]


def test_of_those_that_agree_a_finished_one_is_returned():
    texts = [r"\boxed{4}. To check this, we", r"\boxed{4}"]
    assert vote(texts, [0.9, 0.8], finish_reasons=["length", "stop"]).index == 1


@pytest.mark.parametrize(
    ("question", "texts", "votes"),
    [
        ("Who? (A) Monet (B) Klee (C) Dix", ["A:", "(A) Monet (B) Klee (C) Dix", "It was Klee."], {"B": 1}),
        (
            "What is the capital?",
            ["The capital is Bern. It is old.", "The capital is Bern, on the Aare."],
            {"Bern": 2},
        ),
        ("How much do 5 cost?", ["So she pays $20 for the 5.", "So 5 cost $20."], {"20": 2}),
        ("Fix:\ndef f(x): return x", ["Sure\n```python\ndef f(x): return 1\n```"], {"def f(x): return 1": 1}),
        ("", ["👍", "👍", "👎"], {"👍": 2, "👎": 1}),
        ("", ['{"a": 1,}', '{"a": 1,}', '{"a": 2}'], {'{"a": 2}': 1}),
        ("", ["```sql\nDELETE FROM t\n```\nNow:\n```sql\nSELECT * FROM t\n```"], {"DELETE FROM t": 1}),
        (
            "",
            [f"```js\nconst f = () => 1;\nconsole.log(f({n}));\n```" for n in "12"],
            {"const f = () => 1;": 2},
        ),
    ],
)
def test_habits_of_a_small_model(question, texts, votes):
    assert vote(texts, prefix=question).votes == votes
