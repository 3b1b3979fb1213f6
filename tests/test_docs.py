"""The manual stays true: its table, links, commands and Python."""

import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from docs import settings_table
from vllm_prism import DEMO_MODEL, DEMO_SUMS_MODEL, cli
from vllm_prism.launch import search_settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*/README.md")]
COMMANDS = [
    line
    for page in PAGES
    for block in re.findall(r"```(?:bash)?\n(.*?)```\n", page.read_text(), re.DOTALL)
    for line in block.replace("\\\n", " ").splitlines()
    if line.startswith("vllm-prism ")
]


def test_settings_table_follows_the_declarations():
    assert settings_table.PAGE.read_text() == settings_table.current_page(), (
        "run python -m docs.settings_table"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[11:50])
def test_documented_command_is_understood(command):
    command = command.replace("$(vllm-prism demo --toy sums --model-path)", DEMO_SUMS_MODEL)
    words = shlex.split(command.replace("$(vllm-prism demo --model-path)", DEMO_MODEL), comments=True)
    args = cli.build_parser().parse_args(words[1:])
    search_settings(args)
    assert callable(args.run)


def printed_by(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_python_of_the_readme_runs():
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    # Torch's threads are running before vLLM forks the engine, as in a user's longer program.
    threads = "import torch; torch.set_num_threads(2); torch.ones(1 << 22).exp()\n"
    assert "\\boxed{17}" in printed_by("-c", threads + snippet)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_offline_examples_run(tmp_path):
    assert "agreement" in printed_by(ROOT / "examples/offline.py")
    assert "right replies to 50" in printed_by(
        ROOT / "examples/rejection_sampling.py", tmp_path / "out.jsonl"
    )


def test_the_changelog_has_this_version():
    assert f"## {version('vllm-prism')}" in (ROOT / "CHANGELOG.md").read_text()
