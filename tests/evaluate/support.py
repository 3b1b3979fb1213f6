import argparse
import json

import pytest

from vllm_prism import DEMO_MODEL
from vllm_prism.evaluate import command


def prepare(out, *arguments, model=DEMO_MODEL):
    parser = argparse.ArgumentParser()
    command.add_parser(parser.add_subparsers())
    return command.prepare(parser.parse_args(map(str, ["eval", model, "--out", out, *arguments])))


def problems_in(path, task="custom", *arguments):
    return prepare(
        path.parent / "unused", "--task", task, "--data", path, "--allow-code-execution", *arguments
    ).problems


def evaluate(llm, out, *arguments, model=DEMO_MODEL):
    """The command on a running engine; with None for `llm`, it must not need one. Returns rows by name."""
    prepare(out, *arguments, model=model).run(lambda: llm or pytest.fail("the engine was started"))
    return results(out)


def results(out):
    return {row["name"]: row for row in json.loads((out / "results.json").read_text())}


def saved(out, method):
    _, *records = map(json.loads, (out / "answers" / f"{method}.jsonl").read_text().splitlines())
    return sorted(records, key=lambda record: record["problem"])


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*.json*")}
