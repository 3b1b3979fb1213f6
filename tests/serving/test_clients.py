"""Real clients, and the examples that show them."""

import json
import os
import runpy
import shutil
import subprocess
import sys

import openai
import pytest

from tests.serving.servers import (
    CHAT,
    COMPLETIONS,
    QUESTION,
    ROOT,
    SERVER_SETTINGS,
    TIMEOUT,
    VLLM,
    body_for,
    text_of,
    user,
)
from vllm_prism import DEMO_MODEL, PrismParams, SearchReport, report
from vllm_prism.demo import problems


def run(*command, **options):
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=TIMEOUT, env=os.environ | offline, **options
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_openai_client_reads_replies_reports_and_refusals(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", timeout=TIMEOUT) as client:
        fields = {"model": "test", "seed": 0, "extra_body": {"vllm_xargs": {"prism_final_width": 2}}}
        (choice,) = client.chat.completions.create(messages=user(), **fields).choices
        chunks = client.chat.completions.create(messages=user(), stream=True, **fields)
        pieces = [chunk.choices[0] for chunk in chunks]
        (completion,) = client.completions.create(prompt=QUESTION, **fields).choices
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(messages=user(), presence_penalty=1, stream=True, **fields)

    assert "".join(piece.delta.content for piece in pieces) == choice.message.content
    for searched in (choice, pieces[-1], completion):
        assert SearchReport.from_dict(searched.prism).settings["final_width"] == 2
    assert refusal.value.param == "presence_penalty"


def test_the_openai_example_runs(server, capsys):
    runpy.run_path(str(ROOT / "examples/openai_client.py"))["main"](["--base-url", f"{server.url}/v1"])
    assert "votes" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_vllm_bench_serve(server, tmp_path):
    before = server.wait_until_idle()
    run(
        *(*VLLM, "bench", "serve", "--base-url", server.url, "--model", "test", "--tokenizer", DEMO_MODEL),
        *("--dataset-name", "random", "--random-input-len", "16", "--random-output-len", "24"),
        *("--num-prompts", "6", "--save-result", "--result-filename", str(tmp_path / "result.json")),
    )

    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (6, 6 * 24)
    assert server.metrics()["prism_verifier_calls_total"] > before["prism_verifier_calls_total"]


@pytest.mark.exhaustive
def test_vllm_run_batch_reports_refuses_by_line_and_keeps_the_operators_cap(tmp_path, demo_llm):
    bodies = {
        "search": body_for(CHAT, seed=3, n=2),
        "too long": body_for(CHAT, max_tokens=100, ignore_eos=True),
        "presence_penalty": body_for(CHAT, presence_penalty=1),
        "misplaced": body_for(CHAT, prism_final_width=2),
    }
    lines = [
        {"custom_id": name, "method": "POST", "url": CHAT, "body": body} for name, body in bodies.items()
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run(
        *(*VLLM, "run-batch", "-i", "in.jsonl", "-o", "out.jsonl", "--model", DEMO_MODEL),
        *("--served-model-name", "test", "--dtype", "float32", "--kv-cache-memory-bytes", str(1 << 26)),
        *("--sampler", "prism", "--override-generation-config", '{"max_new_tokens": 44}'),
        cwd=tmp_path,
    )

    results = {line["custom_id"]: line for line in map(json.loads, (tmp_path / "out.jsonl").open())}
    (offline,) = demo_llm.chat(user(), params=PrismParams(seed=3, n=2, max_tokens=44), use_tqdm=False)
    choices = results["search"]["response"]["body"]["choices"]
    assert list(map(text_of, choices)) == [output.text for output in offline.outputs]
    assert [choice["prism"]["nfe"] for choice in choices] == [report(offline, i).nfe for i in range(2)]
    assert results["too long"]["response"]["body"]["usage"]["completion_tokens"] == 44
    assert results["presence_penalty"]["error"]["error"]["param"] == "presence_penalty"
    assert results["misplaced"]["error"]["error"]["param"] == "prism_final_width"


def test_what_lm_eval_sends_by_default_searches(server):
    payload = {"temperature": 0, "seed": 1234, "stop": ["Question:", "<|endoftext|>"], "max_tokens": 48}
    shots = [*user("Which two of 1 2 make 3?"), {"role": "assistant", "content": r"\boxed{1}"}, *user()]

    for choice in (
        server.choice(CHAT, messages=shots, **payload),
        server.choice(COMPLETIONS, prompt=[[5, 6, 7]], **payload),
    ):
        assert choice["prism"]["settings"]["temperature"] > 0
        assert choice["prism"]["verifier_calls"] > 0


@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("lm_eval"), reason="needs lm-eval[api]'s lm_eval on PATH")
def test_the_lm_eval_example_scores_what_llm_chat_does(server, demo_llm, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    example, count = ROOT / "examples/lm_eval", 24
    run(sys.executable, example / "write_problems.py", "--count", str(count), cwd=tmp_path)
    before = server.wait_until_idle()
    run(
        *("lm_eval", "--model", "local-chat-completions", "--apply_chat_template"),
        *("--model_args", f"model=test,base_url={server.url}{CHAT},num_concurrent=8"),
        *("--include_path", example, "--tasks", "prism_demo", "--output_path", "out", "--log_samples"),
        cwd=tmp_path,
    )

    asked = problems(count, seed=0)
    params = PrismParams(temperature=0, seed=1234, max_tokens=48, **SERVER_SETTINGS)
    offline = demo_llm.chat([user(problem["question"]) for problem in asked], params=params, use_tqdm=False)
    num_right = sum(report(o).answer == p["answer"] for o, p in zip(offline, asked, strict=True))
    (samples,), (results,) = (tmp_path.glob(f"out/*/{name}_*") for name in ("samples", "results"))
    texts = {sample["doc_id"]: sample["resps"][0][0] for sample in map(json.loads, samples.open())}

    assert texts == {index: output.outputs[0].text for index, output in enumerate(offline)}
    assert json.loads(results.read_text())["results"]["prism_demo"]["exact_match,box"] == num_right / count
    assert server.metrics()["prism_vote_agreement_count"] == before["prism_vote_agreement_count"] + count
