"""Real `vllm serve` processes on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from vllm_prism.demo import problems

ROOT = Path(__file__).parents[2]
VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
TIMEOUT = 240

CHAT, COMPLETIONS, BATCH = "/v1/chat/completions", "/v1/completions", "/v1/chat/completions/batch"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
QUESTION = problems(1, seed=0)[0]["question"]
PLAIN = {"prism_sampler": "plain"}
POISONED_TOKEN = 7
# Those of the demo server's configuration.
SERVER_SETTINGS = {"final_width": 4, "window": (0.5, 0.9), "prune_margin": 0}
MAX_WIDTH = 128


def user(text=QUESTION):
    return [{"role": "user", "content": text}]


def body_for(route, **fields):
    """The least that a route needs in order to ask the demo's question, and `fields`."""
    needed = {
        CHAT: {"messages": user()},
        COMPLETIONS: {"prompt": QUESTION},
        BATCH: {"messages": [user()]},
        RESPONSES: {"input": QUESTION},
        MESSAGES: {"messages": user(), "max_tokens": 48},
    }
    return {"model": "test"} | needed[route] | fields


def text_of(choice):
    if "text" in choice:
        return choice["text"]
    return (choice.get("message") or choice["delta"]).get("content") or ""


class Server:
    def __init__(self, url, process, log):
        self.url, self.process, self.log = url, process, log
        self.http = httpx.Client(base_url=url, timeout=TIMEOUT, trust_env=False)

    def post(self, route, body):
        # Unlike httpx, `json.dumps` lets NaN and lone surrogates through.
        return self.http.post(route, content=json.dumps(body), headers={"content-type": "application/json"})

    def ask(self, route, **fields):
        response = self.post(route, body_for(route, **fields))
        assert response.status_code == 200, response.text
        return response.json()

    def choice(self, route, **fields):
        (choice,) = self.ask(route, **fields)["choices"]
        return choice

    def stream(self, route, **fields):
        response = self.post(route, body_for(route, stream=True, **fields))
        assert response.status_code == 200, response.text
        events = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
        return [json.loads(event) for event in events if event != "[DONE]"]

    def refusal(self, route, **fields):
        response = self.post(route, body_for(route, **fields))
        assert response.status_code == 400, response.text
        return response.json()["error"]["message"]

    def send_only(self, route, **fields):
        """A connection on which a request was sent. Closing it is a disconnect."""
        body = json.dumps(body_for(route, **fields))
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), TIMEOUT)
        head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        return connection

    def metrics(self):
        """Each of vLLM's samples, summed over its labels."""
        totals = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                name = sample.name.removeprefix("vllm:")
                totals[name] = totals.get(name, 0) + sample.value
        return totals

    def wait_for(self, condition):
        """The first metrics that meet `condition`."""
        deadline = time.monotonic() + TIMEOUT
        while not condition(metrics := self.metrics()):
            assert time.monotonic() < deadline, "the server never reached the expected state"
            time.sleep(0.02)
        return metrics

    def wait_until_idle(self):
        return self.wait_for(lambda now: now["num_requests_running"] == now["num_requests_waiting"] == 0)


@contextlib.contextmanager
def serve(model, folder, *flags, **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*VLLM, "serve", str(model), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--dtype", "float32", "--served-model-name", "test", *flags]
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | {"OMP_NUM_THREADS": "1"} | variables,
            start_new_session=True,
        )
    server = Server(f"http://127.0.0.1:{port}", process, log)
    try:
        deadline = time.monotonic() + TIMEOUT
        while not _is_up(server):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.2)
        yield server
        assert _is_up(server), log.read_text()[-4000:]
        assert "pages leaked" not in log.read_text()
    finally:
        server.http.close()
        process.terminate()
        try:
            process.wait(60)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)


def _is_up(server):
    try:
        return server.http.get("/health").status_code == 200
    except httpx.TransportError:
        return False
