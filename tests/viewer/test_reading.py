"""Following one trajectory through a search, and learning why each thing happened."""

import pytest

from tests.helpers import user
from vllm_prism import PrismParams, demo, report
from vllm_prism.viewer.page import render_page

# Whether nothing covers or clips an element's middle, in the window as it is scrolled.
_IS_SEEN = """element => {
  const box = element.getClientRects()[0];
  const top = box && document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
  return element.contains(top);
}"""


@pytest.fixture(scope="module")
def wide(engine):
    """Random weights never finish early."""
    settings = {"preset": "paper", "initial_width": 64, "final_width": 4, "commit_threshold": 1}
    params = PrismParams(**settings, max_tokens=260, ignore_eos=True, seed=0, trace=True)
    search = report(engine("llada").chat(user("Why?"), params, use_tqdm=False)[0])
    assert search.trace[0]["width"] == 64 and len(search.trace) >= 260
    return search


@pytest.fixture(scope="module")
def fast(demo_llm):
    chats = [user(problem["question"]) for problem in demo.problems(6, 0)]
    params = [PrismParams(preset="fast", seed=seed, trace=True) for seed in range(len(chats))]
    return [report(output) for output in demo_llm.chat(chats, params, use_tqdm=False)]


def is_seen(page, selector):
    return page.locator(selector).first.evaluate(_IS_SEEN)


def lane(trajectory):
    return f'.lane[data-id="{trajectory}"]'


def step_of(page):
    return int(page.input_value("#step"))


def prunes(search):
    return [step for step in search.trace if step["scores"]]


def said_of(page, trajectory):
    return page.locator(f'li[data-id="{trajectory}"] .reason').all_text_contents()


@pytest.mark.parametrize(("width", "height"), [(1280, 800), (390, 844)])
def test_any_trajectory_is_read_beside_the_tree(width, height, visit, wide):
    page = visit(render_page("Why?", wide))
    page.set_viewport_size({"width": width, "height": height})
    page.fill("#step", str(len(wide.trace)))
    page.evaluate("innerWidth < 800 && document.querySelector('nav').scrollIntoView()")
    winner = wide.candidates[wide.winner]
    for trajectory in (63, 0, winner.id):
        page.click(f"{lane(trajectory)} .name")
        assert page.get_attribute("li.selected", "data-id") == str(trajectory)
        for selector in (".lane.selected .name", "li.selected .badge", "#axis .name", "#next-prune"):
            assert is_seen(page, selector), selector
        assert all(key.evaluate(_IS_SEEN) for key in page.locator(".key").all())
    assert page.text_content("li.selected .canvas") == winner.text
    assert is_seen(page, "li.selected .canvas")
    assert page.locator("#tree .name").first.bounding_box()["height"] >= 11
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_paused_trajectories_are_drawn_and_explained(visit, fast):
    search = next(search for search in fast if "never_resumed" in search.trace[-1])
    page = visit(render_page("Why?", search))
    assert "the winning answer has a quorum (2 scoring 0.2 or more)" in page.text_content("#stop")
    assert is_seen(page, "#stop")
    unused = [entry["id"] for entry in search.trace[-1]["never_resumed"]]
    assert page.locator(".lane.pruned").count() == search.pruned - len(unused)
    assert page.locator(".lane .unused").all_text_contents() == ["never resumed"] * len(unused)

    step, entry = next((s, own) for s in search.trace for own in s.get("paused", ()) if own["id"] in unused)
    running, paused = (page.locator(f"{lane(entry['id'])} .span.{kind}") for kind in ("running", "paused"))
    page.click(f"{lane(entry['id'])} .pause")
    assert step_of(page) == step["step"]
    assert running.get_attribute("x2") == paused.get_attribute("x1") == page.get_attribute("#cursor", "x1")
    assert paused.evaluate("line => getComputedStyle(line).strokeDasharray") != "none"
    assert said_of(page, entry["id"])[-1] == f"paused {entry['reason']}"
    assert "the wave holds 2: its tokens are less likely than those of #" in entry["reason"]
    page.fill("#step", str(len(search.trace)))
    assert said_of(page, entry["id"])[0].startswith("never resumed the search stopped: the winning answer")


def test_waiting_for_a_prune_is_not_a_pause(visit, fast):
    def sitting_out(search):
        for step, following in zip(search.trace, search.trace[1:], strict=False):
            moved = {entry["id"] for entry in following["trajectories"]}
            yield from ((search, step, own) for own in step.get("resumed", ()) if own["id"] not in moved)

    search, step, entry = next(found for search in fast for found in sitting_out(search))
    page = visit(render_page("Why?", search))
    page.fill("#step", str(step["step"]))
    assert said_of(page, entry["id"]) == [f"resumed {entry['reason']}"]
    assert f"The search goes on: {step['vote']['standing']}" in page.text_content("#decisions")
    page.fill("#step", str(step["step"] + 1))
    assert said_of(page, entry["id"])[0].startswith("waiting not paused")
    assert page.locator(f"{lane(entry['id'])} .span.waiting").count() == 1


def test_play_keeps_the_selected_trajectory_in_view_to_its_last_token(visit, wide):
    page = visit(render_page("Why?", wide))
    # So small that the text overflows its pane.
    page.set_viewport_size({"width": 320, "height": 560})
    winner = wide.candidates[wide.winner]
    page.click(f"{lane(winner.id)} .chip.final")
    last = step_of(page)
    page.fill("#step", str(last - 6))
    page.evaluate("document.querySelector('nav').scrollIntoView()")
    page.evaluate("document.getElementById('selected').scrollTop = 0")
    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
    page.click("#play")
    for step in range(last - 5, last + 1):
        page.clock.run_for(60)
        assert step_of(page) == step
        assert is_seen(page, "li.selected mark") and is_seen(page, "li.selected .badge")
    assert page.evaluate("document.getElementById('selected').scrollTop") > 0
    [commits] = [own["commits"] for own in wide.trace[last - 1]["trajectories"] if own["id"] == winner.id]
    assert page.locator("li.selected mark").all_text_contents() == [token for _, token in commits]
    assert page.text_content("li.selected .canvas") == winner.text


def test_every_score_has_its_reason_from_prune_to_prune(visit, wide):
    page = visit(render_page("Why?", wide))
    num_alike = 0
    for number, step in enumerate(prunes(wide), 1):
        assert step_of(page) == step["step"]
        assert page.text_content("#decisions").startswith(f"Prune {number} of {len(prunes(wide))}")
        shown = page.locator("li .reason").all_text_contents()
        kept = {f"{own['score']:.2f}" for own in step["scores"] if own["kept"]}
        for own in step["scores"]:
            assert f"{'kept' if own['kept'] else 'pruned'} {own['score']:.2f} {own['reason']}" in shown
            if not own["kept"] and f"{own['score']:.2f}" in kept:
                num_alike += 1
                assert "the last kept" in own["reason"]
        page.click("#next-prune", force=True)
    assert num_alike and page.get_attribute("#next-prune", "aria-disabled") == "true"
    page.click("#previous-prune")
    assert step_of(page) == prunes(wide)[-2]["step"]


def test_the_vote_parts_long_answers_and_says_what_broke_a_tie(visit, engine):
    settings = {"initial_width": 4, "final_width": 4, "vote": "majority", "answer_pattern": "(?s)^.{30}"}
    params = PrismParams(**settings, max_tokens=64, temperature=2, ignore_eos=True, seed=0, trace=True)
    search = report(engine("llada").chat(user("Why?"), params, use_tqdm=False)[0])
    assert list(search.votes.values()) == [1] * 4
    page = visit(render_page("Why?", search))
    assert "after a tie on votes, it scores higher than the runner-up" in page.text_content("#answer-reason")
    rules = "rows => rows.map(row => getComputedStyle(row).borderTopWidth)"
    assert page.locator("#vote tr").evaluate_all(rules) == ["1px"] * 4
    [runner_up] = search.trace[-1]["vote"]["groups"][1]
    page.locator("#vote tr").nth(1).locator("button").click()
    assert page.get_attribute("li.selected", "data-id") == str(runner_up)
    assert is_seen(page, "li.selected .finished")


def test_a_score_leads_to_its_step(visit, wide):
    page = visit(render_page("Why?", wide))
    step = prunes(wide)[1]
    kept = next(own["id"] for own in step["scores"] if own["kept"])
    page.fill("#step", str(step["step"] + 1))
    page.locator(f"{lane(kept)} .chip.kept").filter(has_text=f"Step {step['step']},").click()
    assert (step_of(page), page.get_attribute("li.selected", "data-id")) == (step["step"], str(kept))
    page.locator("#history button").last.click()
    assert step_of(page) > step["step"]


def test_the_keyboard_reaches_every_lane_step_and_prune(visit, wide):
    page = visit(render_page("Why?", wide))
    first, second, *_ = (step["step"] for step in prunes(wide))
    moves = {"Shift+ArrowRight": second, "ArrowLeft": second - 1, "Shift+ArrowLeft": first}
    for key, step in (moves | {"ArrowRight": first + 1}).items():
        page.keyboard.press(key)
        assert step_of(page) == step

    page.focus("#step")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    ids = page.locator(".lane").evaluate_all("lanes => lanes.map(lane => lane.dataset.id).reverse()")
    assert page.get_attribute("li.selected", "data-id") == ids[0]
    for key in ["ArrowDown"] * 30 + ["ArrowUp"]:
        page.keyboard.press(key)
    assert page.get_attribute("li.selected", "data-id") == page.get_attribute(":focus", "data-id") == ids[29]
    assert is_seen(page, ".lane.selected .name")
    page.keyboard.press("Escape")
    assert page.locator(".selected").count() == 0


def test_the_theme_follows_the_system(visit, fast):
    page = visit(render_page("Why?", fast[0]))

    def is_light(selector, name):
        color = page.locator(selector).first.evaluate(f"own => getComputedStyle(own).{name}")
        return sum(map(int, color.removeprefix("rgb(").removesuffix(")").split(","))) > 3 * 128

    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds = [("body", "backgroundColor"), ("section", "backgroundColor"), (".stage", "fill")]
        assert {is_light(*own) for own in backgrounds} == {scheme == "light"}
        assert {is_light(".canvas", "color"), is_light("#tree .name", "fill")} == {scheme == "dark"}
