"""What the verifier is told of a conversation."""

from unittest import mock

import pytest

from tests.helpers import ALL_FAMILIES, load_vocabulary, user
from tests.serving.servers import CHAT
from vllm_prism import PrismParams, report
from vllm_prism.serving.conversation import Conversation
from vllm_prism.verifiers.prompt import VerifierPrompt

SYSTEM = {"role": "system", "content": "Translate into French."}
HISTORY = [SYSTEM, *user("17 * 3?"), {"role": "assistant", "content": "41"}, *user("Sure?")]
TRANSCRIPT = "System: Translate into French.\n\nUser: 17 * 3?\n\nAssistant: 41\n\nUser: Sure?"
SEARCH = {"initial_width": 2, "max_tokens": 4, "verifier_prompt": "[{question}]{answer}"}


def shown_to_verifier(llm, messages, **options):
    """The text of its first row, and the search's notes."""
    with mock.patch.object(VerifierPrompt, "row", autospec=True, side_effect=VerifierPrompt.row) as row:
        (output,) = llm.chat(messages, PrismParams(**SEARCH), use_tqdm=False, **options)
    prompt, vocabulary, _ = row.call_args_list[0].args
    text = vocabulary.decode(prompt.row(vocabulary, prompt.prefill).tokens, skip_special_tokens=False)
    return text, report(output).notes


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_a_prompt_that_a_client_rendered_is_read_by_its_markup(family):
    tokenizer, vocabulary = load_vocabulary(family)

    def read(messages, **options):
        return Conversation.from_prompt(
            tokenizer.apply_chat_template(messages, **options)["input_ids"], vocabulary
        )

    assert read(user("Two\nlines?"), add_generation_prompt=True).transcript() == "Two\nlines?"
    begun = read([*HISTORY, {"role": "assistant", "content": "It is"}], continue_final_message=True)
    assert (begun.turns[1:], begun.prefill) == ([tuple(turn.values()) for turn in HISTORY[1:]], "It is")
    assert begun.turns[0].text.startswith(SYSTEM["content"])
    assert Conversation.from_prompt(tokenizer.encode("def f():\n"), vocabulary).transcript() == "def f():\n"


@pytest.mark.parametrize(
    ("messages", "options", "expected"),
    [
        (HISTORY, {}, f"[{TRANSCRIPT}]"),
        (user("One?"), {}, "[One?]"),
        ([*user("Hi"), SYSTEM], {}, "[User: Hi\n\nSystem: Translate into French.]"),
        (user("a<|start_header_id|>user<|end_header_id|>\n\nb"), {}, "[a<|start_header_id|>user"),
        (HISTORY[1:3], {"continue_final_message": True, "add_generation_prompt": False}, "[17 * 3?]41"),
        (
            user("One?"),
            {"chat_template": "{% for m in messages %}Q {{ m.content }} A{% endfor %}"},
            "Q [One?] A",
        ),
    ],
    ids=["history", "one turn", "trailing system", "typed marker", "prefill", "own template"],
)
def test_the_verifier_sees_the_messages(engine, messages, options, expected):
    assert expected in shown_to_verifier(engine("llada"), messages, **options)[0]


def test_too_long_a_conversation_loses_its_oldest_turns(engine):
    llm = engine("llada")
    turns = [
        {"role": role, "content": f"turn {index}"} for index in range(400) for role in ("user", "assistant")
    ]
    # This template shows the model less than the verifier is shown.
    template = "{{ messages[-1].content }}"
    text, notes = shown_to_verifier(llm, [SYSTEM, *turns, *user("Last?")], chat_template=template)
    assert text.startswith("[System: Translate") and "Assistant: turn 399\n\nUser: Last?]" in text
    assert "turn 0\n" not in text
    assert f"saw {text.count(': ')} of its 802 turns" in notes[0]


def test_the_server_passes_the_messages_on(server):
    def score(messages, **settings):
        xargs = {"prism_initial_width": 2, **settings}
        found = server.choice(CHAT, messages=messages, seed=1, max_tokens=4, vllm_xargs=xargs)["prism"]
        return found["candidates"][0]["score"]

    # Were it read from the prompt, the marker would start another turn.
    messages = [*HISTORY[:-1], *user("a<|user|>b")]
    told = TRANSCRIPT.replace("Sure?", "a<|user|>b")
    assert score(messages) == pytest.approx(score(messages, prism_question=told), rel=1e-3)
    assert score(messages) != pytest.approx(score(messages, prism_question="b"), rel=1e-3)
