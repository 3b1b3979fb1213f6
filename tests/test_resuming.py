"""No run mixes two configurations, and what release 0.1.0 saved goes on as it began."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.batch.test_files import answer, job_for, staged_requests
from tests.evaluate.support import contents, evaluate, results, saved
from tests.helpers import ask, copy_checkpoint, user, written
from vllm_prism import DEMO_MODEL, cli
from vllm_prism.batch.job import Job, Recipe
from vllm_prism.batch.worker import Worker
from vllm_prism.config import inheritance
from vllm_prism.config.presets import PRESETS
from vllm_prism.config.resumption import Resumption
from vllm_prism.evaluate.store import Store
from vllm_prism.fingerprint import changes, engine_fingerprint
from vllm_prism.inputs.rows import RowReader
from vllm_prism.inputs.source import Source

ROWS = "prompt\na\nb\nc\nd\n"
REVERSED = "prompt\nd\nc\nb\na\n"
# The settings that 0.1.0 lacked, at the values that do what it did.
SINCE_RELEASE = {
    "answer_pattern": None,
    "horizon": -1,
    "template": None,
    "details": False,
    "prune_after": 1,
    "edit_threshold": None,
    "max_edit_steps": 16,
    "prune_at": "window",
    "prune_margin": 0,
    "refresh_after": 1,
    "with_greedy": False,
}
BATCH_SETTINGS = {"seed": 3, "max_tokens": 16, "preset": "fast"}


@pytest.fixture
def model(tmp_path):
    folder = copy_checkpoint("llada", tmp_path)
    shutil.copy(Path(__file__).parent / "golden/llada/config.json", folder)
    os.utime(folder / "model.safetensors", (1700000000, 1700000000))
    return folder


@pytest.fixture
def released(tmp_path, model):
    folder = shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "released")
    manifest = folder / "out.jsonl.checkpoint/manifest.json"
    manifest.write_text(manifest.read_text().replace("/tmp/model", str(model)))
    return folder


@pytest.fixture
def other_defaults(monkeypatch):
    for name, value in {"temperature": 1.3, "vote": "best", "initial_width": 9, "remask_count": 1}.items():
        monkeypatch.setitem(inheritance._DECLARED, name, value)
    monkeypatch.setitem(PRESETS, "fast", {"initial_width": 5, "quorum": 2})


def job_of(folder, model, **arguments):
    recipe = Recipe(str(model), BATCH_SETTINGS, {"dtype": "float32"} | arguments)
    return Job(Source(folder / "in.jsonl", RowReader()), folder / "out.jsonl", recipe)


def test_input_that_changes_before_it_is_staged_costs_no_row_its_own_answer(tmp_path):
    source = written(tmp_path / "in.csv", ROWS)
    job = job_for(source, tmp_path / "out.jsonl")
    with job.held():
        written(source, REVERSED)
        with pytest.raises(ValueError, match="changed during the run"):
            answer(job)
        assert job.num_finished() == 0
        written(source, ROWS)
        assert [request["prompt"] for request in staged_requests(job)] == list(map(user, "abcd"))


@pytest.mark.parametrize("stage", ["survey", "stage", "publish"])
def test_input_that_is_changed_and_restored_while_it_is_read_is_refused(tmp_path, monkeypatch, stage):
    source, rows, now = written(tmp_path / "in.csv", ROWS), Source.rows, ["survey"]

    def rows_of_another_file(self):
        if now[-1] != stage:
            return rows(self)
        written(source, REVERSED)
        found = list(rows(self))
        written(source, ROWS)
        return iter(found)

    os.utime(source, (1, 1))
    monkeypatch.setattr(Source, "rows", rows_of_another_file)
    with pytest.raises(ValueError, match="changed during the run"):
        job = job_for(source, tmp_path / "out.jsonl")
        with job.held():
            now.append("stage")
            answer(job)
            now.append("publish")
            job.publish()
    assert now[-1] == stage and not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(
    "name", ["generation_config.json", "tokenizer_config.json", "chat_template.jinja", "model.safetensors"]
)
def test_batch_refuses_a_model_with_any_file_changed(released, model, name):
    with job_of(released, model).held():
        pass
    with (model / name).open("a") as file:
        file.write(" ")
    with pytest.raises(ValueError, match=f"model file {name} was"), job_of(released, model).held():
        pass


def test_a_model_may_move_and_gain_a_trainers_logs(released, model, tmp_path):
    with job_of(released, model).held():
        pass
    moved = shutil.copytree(model, tmp_path / "moved", copy_function=shutil.copy)
    for name in ("trainer_state.json", "optimizer.pt", "README.md"):
        written(moved / name, "{}")
    job = job_of(released, moved, hf_token="secret", max_num_seqs=2)
    with job.held():
        assert job.num_finished() == 2
    assert "secret" not in (job.checkpoint.folder / "manifest.json").read_text()


@pytest.mark.parametrize("argument", ["prism_verifier_model", "tokenizer", "generation_config"])
def test_the_files_that_an_engine_argument_names_count_too(model, argument):
    before = engine_fingerprint(DEMO_MODEL, {argument: str(model)})
    written(model / "generation_config.json", "{}")
    now = engine_fingerprint(DEMO_MODEL, {argument: str(model)})
    assert changes(before, now).startswith(f"{argument} file generation_config.json was")


def test_a_hub_model_is_known_by_its_commit(tmp_path):
    repository = tmp_path / "models--ours--tiny"
    program = (
        "import vllm_prism.fingerprint as f; print(f.engine_fingerprint('ours/tiny', {})['model commit'])"
    )
    for commit in ("a" * 40, "b" * 40):
        written(repository / "snapshots" / commit / "config.json", "{}")
        written(repository / "refs/main", commit)
        offline = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        assert (
            subprocess.check_output([sys.executable, "-c", program], env=offline, text=True) == f"{commit}\n"
        )


def test_a_model_that_changes_while_the_engine_starts_is_refused(engine, model, tmp_path, monkeypatch):
    class Retrained:
        def __bool__(self):
            written(model / "generation_config.json", "{}")
            return True

    with pytest.raises(ValueError, match=r"did not load the model.*generation_config\.json"):
        evaluate(Retrained(), tmp_path / "out", "--task", "demo", "--limit", 1, model=model)

    arguments = {"dtype": "float32", "kv_cache_memory_bytes": 1 << 26}
    stale = engine_fingerprint(str(model), arguments) | {"model file config.json": "0"}
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    with pytest.raises(ValueError, match=r"did not load the model.*config\.json was 0"):
        Worker(str(model), {}, arguments, fingerprint=stale)


def test_a_released_batch_goes_on_under_its_saved_settings(released, model, engine, other_defaults):
    job = job_of(released, model)
    with job.held():
        first, _ = (json.loads(samples[0]["prism"]) for _, samples in job.checkpoint.saved())
        resumed = BATCH_SETTINGS | staged_requests(job)[0]["settings"]
        assert ask(engine("llada"), "Hi", **BATCH_SETTINGS)[1].settings != first["settings"]
        assert ask(engine("llada"), "Hi", **resumed)[1].settings == first["settings"] | SINCE_RELEASE


@pytest.mark.slow
def test_a_released_batch_is_finished_by_the_command(released, model):
    saved_files = sorted((released / "out.jsonl.checkpoint/results").iterdir())
    # As if the release's default had been another, which only its reports can tell.
    for file in saved_files:
        (row,) = pq.read_table(file).to_pylist()
        row["prism"] = row["prism"].replace('"temperature": 0.7', '"temperature": 0.9')
        pq.write_table(pq.read_table(file).set_column(1, "prism", [[row["prism"]]]), file)
    kept = [pq.read_table(file)["generated_text"][0].as_py() for file in saved_files]
    flags = ["--seed", "3", "--max-tokens", "16", "--prism-preset", "fast", "--dtype", "float32"]
    files = [model, released / "in.jsonl", released / "out.jsonl"]
    done = subprocess.run(
        [sys.executable, "-m", "vllm_prism.cli", "batch", *files, *flags], capture_output=True
    )
    assert b"(2 from an earlier run): 12 answered" in done.stdout, done.stderr
    rows = list(map(json.loads, (released / "out.jsonl").read_text().splitlines()))
    assert [row["id"] for row in rows] == list(range(12))
    assert [row["generated_text"] for row in rows[:2]] == kept
    assert all(row["prism"]["settings"] == rows[0]["prism"]["settings"] | SINCE_RELEASE for row in rows[2:])
    assert rows[-1]["prism"]["settings"]["temperature"] == 0.9


def test_a_released_batch_still_refuses_other_weights_or_settings(released, model, capsys):
    files = [str(model), str(released / "in.jsonl"), str(released / "out.jsonl")]
    os.utime(model / "model.safetensors")
    assert cli.main(["batch", *files, "--seed", "4", "--max-tokens", "16", "--prism-preset", "fast"]) == 2
    complaint = capsys.readouterr().err
    assert all(f"{name} was" in complaint for name in ("model files", "seed", "engine dtype"))


def test_a_released_evaluation_opens_whole_and_goes_on(released, model, engine, other_defaults):
    out = released / "evaluation"
    data = ("--task", "gsm8k", "--data", released / "problems.jsonl", "--prism-max-tokens", 16)
    arguments = (*data, "--method", "greedy", "--method", "prism-k2", "--dtype", "float32")
    rows, files = results(out), contents(out)
    again = evaluate(None, out, *arguments, "--limit", 2, model=model)
    assert {method: {key: row[key] for key in rows[method]} for method, row in again.items()} == rows

    evaluate(engine("llada"), out, *arguments, model=model)
    assert all(
        file.read_bytes().startswith(before) for file, before in files.items() if file.suffix == ".jsonl"
    )
    for method in rows:
        first, _, added = (record["report"]["settings"] | {"seed": 0} for record in saved(out, method))
        assert added == first | SINCE_RELEASE

    written(model / "generation_config.json", "{}")
    with pytest.raises(ValueError, match="model was checkpoint"):
        evaluate(None, out, *arguments, model=model)


def test_a_released_evaluation_of_the_demo_opens_though_the_demo_lost_its_settings(tmp_path):
    header = {"format": 1, "task": "demo", "model": "checkpoint 47fae2cd6b1878b8", "engine": {}}
    written(tmp_path / "problems.jsonl", json.dumps(header) + "\n")
    Store(tmp_path, "demo", DEMO_MODEL, {}, [])
    with pytest.raises(ValueError, match="model was checkpoint"):
        Store(tmp_path, "demo", str(Path(__file__).parent / "golden/llada"), {}, [])


def resumed(stated, reports):
    resumption = Resumption()
    for report in reports:
        resumption.add({}, report)
    return stated | resumption.settings({})


def test_one_rows_settings_do_not_pass_to_another(engine, monkeypatch):
    llm, resumption = engine("llada"), Resumption()
    rows = [{}, {"preset": "paper"}, {"initial_width": 4, "seed": 1}, {"initial_width": 4, "seed": 2}]

    def settings(own):
        return ask(llm, "Hi", **{"max_tokens": 2, "seed": 0} | own)[1].settings

    fresh = list(map(settings, rows))
    for own, saved_settings in zip(rows[1:3], fresh[1:3], strict=True):
        resumption.add(own, {"settings": saved_settings, "notes": []})
    assert [settings(resumption.settings(own)) for own in rows] == fresh
    monkeypatch.setitem(inheritance._DECLARED, "temperature", 1.3)
    assert [settings(resumption.settings(own)) for own in rows[1:]] == fresh[1:]


def test_a_released_batch_goes_on_without_the_row_fields_that_it_never_read(released, model):
    messages = [*user("Hi"), {"role": "assistant", "content": "Hello"}]
    source = written(released / "in.jsonl", (json.dumps({"messages": messages, "seed": "x"}) + "\n") * 3)
    manifest = json.loads((path := released / "out.jsonl.checkpoint/manifest.json").read_text())
    manifest["run"]["input"] = Source(source, RowReader()).digest()
    path.write_text(json.dumps(manifest))
    for _ in range(2):
        with (job := job_of(released, model)).held():
            assert [request["prompt"] for request in staged_requests(job)] == [messages]


def test_what_was_fitted_to_one_prompt_is_not_handed_on(engine):
    llm, alone = (
        engine("llada", max_model_len=320, max_num_batched_tokens=320, max_num_seqs=2),
        {"sampler": "plain"},
    )
    long, short = (ask(llm, text, steps_per_block=1, **alone)[1].to_dict() for text in ("x " * 60, "x"))
    assert long["settings"]["max_tokens"] < short["settings"]["max_tokens"] == 256
    assert ask(llm, "x", **resumed(alone, [long]))[1].settings["max_tokens"] == 256
    again = ask(llm, "x " * 60, **resumed(alone, [long, short]))[1].settings
    assert again["seed"] not in (long["settings"]["seed"], short["settings"]["seed"])
    assert again | {"seed": 0} == long["settings"] | {"seed": 0}


def test_a_mount_point_is_refused_before_any_work(tmp_path):
    source, volume = written(tmp_path / "in.csv", ROWS), tmp_path / "volume"
    volume.mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" "$0" && exec "$@"', volume]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    command = [sys.executable, "-m", "vllm_prism.cli", "batch", DEMO_MODEL, source, volume]
    done = subprocess.run([*mounted, *command], capture_output=True, text=True)
    assert done.returncode == 2 and "is a mount point" in done.stderr and f"{volume}/results" in done.stderr
