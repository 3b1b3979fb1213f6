"""`template`: a reply with holes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.test_pages import TIGHT
from tests.helpers import ALL_FAMILIES, FAMILIES, GOLDEN, ask, complete, every_page_is_free, load_vocabulary
from tests.reference.network import Network
from vllm_prism.demo import problems

PROMPT = list(range(10, 31))
parts = st.lists(st.tuples(st.text("ab 7\né", max_size=20), st.integers(1, 14)), min_size=1, max_size=3)
searches = st.fixed_dictionaries(
    {
        "cache": st.sampled_from(["exact", "adaptive", "shared"]),
        "block_length": st.sampled_from([4, 8, 32]),
        "preset": st.sampled_from(["default", "paper"]),
        "verifier": st.sampled_from(["random", "confidence"]),
        "refresh_below": st.sampled_from([0, 0.9]),
        "seed": st.integers(0, 9),
    }
)


def laid_out(family, parts, ending):
    """The template, and its tokens with None for a hole."""
    encode = load_vocabulary(family)[1].encode
    template = "".join(f"{text}<|mask:{count}|>" for text, count in parts) + ending
    return template, [own for text, count in [*parts, (ending, 0)] for own in encode(text) + [None] * count]


@pytest.mark.parametrize("family", ALL_FAMILIES)
@settings(max_examples=6)
@given(parts=parts, ending=st.sampled_from(["", ".", " the end"]), search=searches)
def test_fixed_text_survives_prunes_forks_and_a_small_pool(engine, family, parts, ending, search):
    template, layout = laid_out(family, parts, ending)
    stated = {
        "initial_width": 4,
        "final_width": 3,
        "steps_per_block": 4,
        "remask_by": "random",
        "details": True,
        "prune_after": 1,
    }
    output, found = complete(engine(family), PROMPT, template=template, **stated | search)
    for own in found.candidates:
        assert [
            token if step == 0 else None for token, step in zip(own.token_ids, own.steps, strict=True)
        ] == layout
        assert load_vocabulary(family)[1].mask_id not in own.token_ids and own.finish_reason == "stop"
    assert output.outputs[0].finish_reason == "stop" and output.outputs[0].text.endswith(ending)
    tight = engine(family, **TIGHT)
    assert [
        own.text for own in complete(tight, PROMPT, template=template, **stated | search)[1].candidates
    ] == [own.text for own in found.candidates]
    assert every_page_is_free(tight)


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_a_hole_is_predicted_from_the_text_on_both_sides(engine, family):
    template, layout = laid_out(family, [("ab ", 1)], " ba" * 300)
    output, _ = complete(
        engine(family), PROMPT, template=template, sampler="plain", temperature=0, logprobs=2
    )
    network, mask_id, hole = Network(GOLDEN / family), load_vocabulary(family)[1].mask_id, layout.index(None)
    canvas = PROMPT + [mask_id if token is None else token for token in layout]
    expected = network(torch.tensor([canvas]))[0, len(PROMPT) + hole - network.shift].log_softmax(0)
    (choice,) = output.outputs
    assert choice.cumulative_logprob == pytest.approx(expected[choice.token_ids[hole]].item(), abs=1e-3)
    assert (choice.logprobs[0][layout[0]].logprob, choice.logprobs[0][layout[0]].rank) == (0, 1)


def test_the_demo_fills_in_the_answer_that_it_would_have_written(demo_llm):
    question = problems(1, seed=0)[0]["question"]
    output, found = ask(demo_llm, question, seed=0)
    start, _, end = output.outputs[0].text.rpartition(found.answer)
    count = len(demo_llm.get_tokenizer().encode(found.answer, add_special_tokens=False))
    filled, _ = ask(demo_llm, question, seed=0, template=start + "<|mask|>" * count + end)
    assert filled.outputs[0].text == output.outputs[0].text


def test_a_templates_text_stays_text(engine):
    output, _ = complete(engine("llada"), PROMPT, template="<|eot_id|><|mask|>!", sampler="plain")
    assert output.outputs[0].text.startswith("<|eot_id|>") and output.outputs[0].text.endswith("!")


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"template": "no holes"}, "template: it has no hole"),
        ({"template": "<|mask:0|>"}, "is not a hole"),
        ({"template": "<|mask|> <|mask: 3|>"}, "is not a hole"),
        ({"template": "<|mdm_mask|>"}, "is not a hole"),
        ({"template": "<|mask:999999999|>"}, "template: it does not fit"),
        ({"template": "<|mask:4090|>"}, "template: .*the longest template that fits"),
        ({"template": "<|mask:9|>", "max_tokens": 8}, "max_tokens: the template has 9"),
        ({"template": "a\n<|mask|>", "stop": "\n"}, "stop: the template's fixed text"),
        ({"template": "\ud800<|mask|>"}, "template"),
    ],
)
def test_a_bad_template_is_refused(engine, stated, message):
    with pytest.raises(ValueError, match=message):
        complete(engine("llada"), PROMPT, **stated)
