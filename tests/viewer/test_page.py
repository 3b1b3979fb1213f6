"""The page of a search, in a real browser."""

import os
import subprocess
import sys

import pytest

from vllm_prism import DEMO_MODEL, PrismParams, SearchReport, demo, report
from vllm_prism.cli import main
from vllm_prism.viewer.page import render_page

MARKUP = '</script></title><img src=x onerror="document.title=1"><!-- {{ 7 * 7 }} &amp;'


@pytest.fixture(scope="module")
def search(engine):
    """Random weights never finish early, so this search prunes twice and has forks of forks."""
    params = PrismParams(preset="paper", final_width=4, max_tokens=40, ignore_eos=True, seed=0, trace=True)
    return report(engine("llada").chat([{"role": "user", "content": "Why?"}], params, use_tqdm=False)[0])


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_the_tree_shows_every_fork_and_score(visit, search):
    page = visit(render_page("Why?", search))
    assert page.locator(".lane").count() == 16 + search.forks
    assert page.locator(".fork").count() == search.forks > 0
    assert page.locator(".lane.pruned").count() == page.locator(".chip.dropped").count() == search.pruned
    for candidate in search.candidates:
        earlier = [s["score"] for step in search.trace for s in step["scores"] if s["id"] == candidate.id]
        shown = texts(page, f'.lane[data-id="{candidate.id}"] .chip text')
        assert shown == [f"{score:.2f}" for score in (candidate.score, *earlier)]
    winner = search.candidates[search.winner]
    assert page.get_attribute(".lane.winner", "data-id") == str(winner.id)
    assert texts(page, "#reply") == [winner.text]
    assert texts(page, "#vote th") == list(search.votes)


def test_it_opens_on_the_first_prune(visit, search):
    page = visit(render_page("Why?", search))
    prune = next(step for step in search.trace if step["scores"])
    assert page.input_value("#step") == str(prune["step"])
    for scored in prune["scores"]:
        assert texts(page, f'li[data-id="{scored["id"]}"] .guess') == [scored["text"]]
    for fork in prune["forks"]:
        child = page.locator(f'li[data-id="{fork["child"]}"]')
        assert texts(child, ".badge") == [f"fork of {fork['parent']}"]
        assert child.locator(".remasked").count() == len(fork["remasked"]) == 2


def test_trajectories_fill_in_step_by_step(visit, search):
    page = visit(render_page("Why?", search))
    committed = {}
    for step in search.trace[:3]:
        page.fill("#step", str(step["step"]))
        commits = dict(step["trajectories"][5]["commits"])
        committed |= commits
        [canvas] = texts(page, 'li[data-id="5"] .canvas')
        assert canvas.startswith("".join(committed[position] for position in sorted(committed)))
        assert texts(page, 'li[data-id="5"] mark') == list(commits.values())

    page.fill("#step", str(len(search.trace) - 1))
    page.click("#play")
    page.locator("#status", has_text=f"Step {len(search.trace)} of").wait_for()
    assert texts(page, "#play") == ["Play"]
    by_id = sorted(search.candidates, key=lambda candidate: candidate.id)
    assert texts(page, "li .canvas") == [candidate.text for candidate in by_id]


def test_clicking_a_lane_goes_to_its_text(visit, search):
    page = visit(render_page("Why?", search))
    prune = [step for step in search.trace if step["scores"]][-1]
    dropped = next(scored["id"] for scored in prune["scores"] if not scored["kept"])
    page.fill("#step", str(len(search.trace)))
    page.click(f'.lane[data-id="{dropped}"] .target', position={"x": 40, "y": 4})
    assert page.input_value("#step") == str(prune["step"])
    assert page.get_attribute("li.selected", "data-id") == str(dropped)


@pytest.mark.parametrize("quorum_score", [0, 1])
def test_a_quorum_pauses_trajectories_and_may_resume_them(quorum_score, visit, engine):
    settings = {
        "preset": "paper",
        "quorum": 1,
        "quorum_score": quorum_score,
        "final_width": 4,
        "max_tokens": 24,
    }
    # A pattern finds an answer even in random text.
    params = PrismParams(**settings, answer_pattern=r"^\W*(\w)", ignore_eos=True, seed=0, trace=True)
    search = report(engine("llada").generate("Why?", params, use_tqdm=False)[0])
    page = visit(render_page("Why?", search))
    page.fill("#step", str(len(search.trace)))
    assert page.locator("#status").text_content().startswith(f"Step {len(search.trace)} of")
    assert page.locator("li .finished").count() == len(search.candidates)
    assert page.locator("li .paused").count() == 4 - len(search.candidates)
    assert (len(search.candidates) == 1) == (quorum_score == 0)


def test_every_text_stays_text(visit, search):
    def marked_up(value, key=None):
        if isinstance(value, dict):
            return {name: marked_up(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [marked_up(item, key) for item in value]
        return MARKUP if isinstance(value, str) and key != "stage" else value

    data = marked_up(search.to_dict()) | {"votes": {MARKUP: 4}, "notes": [MARKUP]}
    data["trace"][-1]["vote"]["groups"] = [[candidate.id for candidate in search.candidates]]
    page = visit(render_page(MARKUP, SearchReport.from_dict(data)))
    for selector in ("#question", "#reply", "#vote th", ".guess", "li mark"):
        assert set(texts(page, selector)) == {MARKUP}
    for selector in ("#stop", "#answer-reason", "#reply-reason", "li .reason", ".chip.kept title"):
        assert MARKUP in texts(page, selector)[0]
    assert page.locator("img").count() == 0
    assert page.title().startswith("PRISM search: </script></title>")


def test_a_trace_without_reasons_is_refused(search):
    steps = [{key: value for key, value in step.items() if key != "vote"} for step in search.trace]
    with pytest.raises(ValueError, match="no reasons"):
        render_page("Why?", SearchReport.from_dict(search.to_dict() | {"trace": steps}))


def test_one_step_of_one_trajectory_with_no_answer(visit, engine):
    params = PrismParams(sampler="plain", max_tokens=1, task="math", temperature=0, trace=True)
    lone = report(engine("llada").generate("Why?", params, use_tqdm=False)[0])
    page = visit(render_page("Why?", lone))
    assert page.locator(".lane").count() == 1
    assert texts(page, "#answer") == ["no answer"]


def test_the_command_writes_the_page(visit, demo_llm, tmp_path):
    question, out = demo.problems(1, 0)[0]["question"], tmp_path / "new" / "search.html"
    options = ["--out", out, "--prism-seed", "5", "--prism-final-width", "3", "--dtype", "float32"]
    subprocess.run(
        [sys.executable, "-m", "vllm_prism.cli", "trace", DEMO_MODEL, question, *options],
        check=True,
        env=os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
    )
    [output] = demo_llm.chat([{"role": "user", "content": question}], PrismParams(seed=5, final_width=3))
    page = visit(out.read_text(encoding="utf-8"))
    assert texts(page, "#question") == [question]
    assert texts(page, "#reply") == [output.outputs[0].text]
    assert page.locator(".chip.final").count() == len(report(output).candidates)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([" "], "the question is empty"),
        (["Why?", "--out", "."], "is a directory"),
        (["Why?", "--no-prism-trace"], "nothing to show"),
        (["Why?", "--prism-final-width", "99"], "can't be above initial_width"),
    ],
)
def test_bad_options_are_refused_before_the_engine_starts(arguments, cause, tmp_path, capsys):
    assert main(["trace", str(tmp_path), *arguments]) == 2
    assert cause in capsys.readouterr().err
