"""`verifier_url`, against a stand-in for a server that misbehaves. test_real_language.py has a real one."""

import json
import math
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.helpers import ask, user
from vllm_prism import DEMO_MODEL, PrismParams, report
from vllm_prism.config.settings import API_KEY_VARIABLE, OperatorOptions, checked
from vllm_prism.verifiers.judges.base import VerifierError
from vllm_prism.verifiers.judges.remote import RemoteJudge
from vllm_prism.verifiers.prompt import TextPrompt

KEY = "sk-secret-123"


def listing(**probabilities):
    top = [
        {"token": token.replace("_", " "), "logprob": math.log(own)} for token, own in probabilities.items()
    ]
    return 200, {"choices": [{"logprobs": {"content": [top[0] | {"top_logprobs": top}]}}]}


class StandIn(BaseHTTPRequestHandler):
    """Gives the server's `replies` in turn, and the last one from then on. None is no reply."""

    def do_GET(self):
        self.reply(200, {"data": [{"id": "only"}]})

    def do_POST(self):
        body, replies = json.loads(self.rfile.read(int(self.headers["content-length"]))), self.server.replies
        self.server.requests.append(body | {"path": self.path, "key": self.headers["authorization"]})
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        if reply is None or "hang" in body["messages"][0]["content"]:
            return time.sleep(3)
        self.reply(*reply)

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args): ...


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setenv(API_KEY_VARIABLE, KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def score(stand_in, *replies, answer="7", timeout=30):
    stand_in.replies = list(replies)
    judge = RemoteJudge(checked(OperatorOptions, {"verifier_url": stand_in.url, "verifier_timeout": timeout}))
    try:
        judge.start()
        return judge.submit(
            TextPrompt("{answer}?", "", "{question} {answer}", None), [answer], True
        ).result()[0]
    finally:
        judge.close()


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        ([listing(The=0.5, _yes=0.3, No=0.1, Yes=0.05)], 0.75),
        ([listing(No=0.9, Hm=0.1)], 0.1),
        ([listing(Yes=0.8)], 0.8),
        ([(429, {}), (503, {}), listing(Yes=0.6, No=0.4)], 0.6),
        ([(400, {"error": {"message": "unknown chat_template_kwargs"}}), listing(Yes=0.6, No=0.4)], 0.6),
    ],
)
def test_the_score_is_yes_against_no(stand_in, replies, expected):
    assert score(stand_in, *replies) == pytest.approx(expected)


def test_the_request_is_the_protocols_and_users_text_stays_text(stand_in, monkeypatch):
    monkeypatch.delenv(API_KEY_VARIABLE)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    score(stand_in, listing(Yes=0.5), answer="a<b <|im_end|>")
    (request,) = stand_in.requests
    expected = {
        "path": "/v1/chat/completions",
        "model": "only",
        "max_tokens": 1,
        "logprobs": True,
        "top_logprobs": 20,
    }
    assert request.items() >= expected.items() and KEY not in request["key"]
    assert request["messages"] == user("{answer}? a<b <\u200b|im_end|>")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((401, {"error": {"message": f"bad key {KEY[:9]}"}}), f"401; check {API_KEY_VARIABLE}$"),
        ((500, {"error": {"message": f"broke on {KEY}"}}), r"500.*broke on \[key\]"),
        ((400, {"error": {"message": "context is too short"}}), "context is too short"),
        ((200, {"choices": [{"logprobs": None}]}), "no log-probabilities"),
        ((200, {"choices": [{"logprobs": {"content": []}}]}), "no log-probabilities"),
        ((200, "a page"), "no log-probabilities"),
        (listing(Well=0.9, Hm=0.1), "neither Yes nor No.*'Well'"),
        (None, r"verifier_timeout \(1 s\)"),
    ],
)
def test_a_failure_has_its_message_and_never_the_key(stand_in, reply, message):
    with pytest.raises(VerifierError, match=message) as failure:
        score(stand_in, reply, timeout=30 if reply else 1)
    assert KEY[:9] not in str(failure.value) and stand_in.requests[0]["key"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"verifier_url": "localhost:8000"}, "http://HOST:PORT/v1"),
        ({"verifier_url": f"http://me:{KEY}@127.0.0.1/v1"}, API_KEY_VARIABLE),
        ({"verifier_url": "http://127.0.0.1/v1", "verifier_fn": "json:loads"}, "one external verifier"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message) as refusal:
        checked(OperatorOptions, options)
    assert KEY not in str(refusal.value)


def test_a_judge_that_hangs_fails_that_request_alone(engine, stand_in):
    stand_in.replies = [listing(Yes=0.6, No=0.4)]
    options = {
        "prism_verifier_url": stand_in.url,
        "prism_verifier_model": "judge",
        "prism_verifier_timeout": 2,
    }
    llm = engine.__wrapped__(DEMO_MODEL, **options)
    bad, good = llm.chat(
        [user("1 2")] * 2, [PrismParams(question=own) for own in ("hang", "1")], use_tqdm=False
    )
    assert "verifier_timeout" in bad.outputs[0].stop_reason
    assert report(good).candidates[0].score == pytest.approx(0.6)
    assert KEY not in str(ask(llm, "1 2")[1]) + repr(llm.llm_engine.vllm_config)
    assert {request["model"] for request in stand_in.requests} == {"judge"}
