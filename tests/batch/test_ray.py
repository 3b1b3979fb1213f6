"""The batch command and function on real Ray, held against one engine's answers."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import ray

from tests.batch.support import Run, engine_processes, has_ended, second_node, wait_until, write_json_lines
from tests.helpers import user
from vllm_prism import DEMO_MODEL, PrismParams, SearchReport, demo, report
from vllm_prism.batch import generate, local_ray

pytestmark = pytest.mark.slow

QUESTIONS = [problem["question"] for problem in demo.problems(48, 0)]
ENGINE = {"dtype": "float32", "kv_cache_memory_bytes": 1 << 28}
FLAGS = ["--seed", "3", "--prism-initial-width", "6", "--engine-args", json.dumps(ENGINE)]


def params(**changes):
    return PrismParams(seed=3, initial_width=6, **changes)


@pytest.fixture(scope="module")
def expected(demo_llm):
    return demo_llm.chat([user(question) for question in QUESTIONS], params=params(), use_tqdm=False)


def check_answers(rows, outputs):
    assert [row["generated_text"] for row in rows] == [output.outputs[0].text for output in outputs]
    for row, output in zip(rows, outputs, strict=True):
        found = SearchReport.from_dict(
            json.loads(row["prism"]) if isinstance(row["prism"], str) else row["prism"]
        )
        assert [c.text for c in found.candidates] == [c.text for c in report(output).candidates]
        assert row["error"] is None


@pytest.fixture
def watched(tmp_path):
    """A prefix that runs a command with only loopback, and shows afterwards that it tried nothing else."""
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    trace = tmp_path / "trace"
    # With -D the exit code is the command's own, whatever strace makes of a process that is being killed.
    traced = ["strace", "-Dfqq", "--seccomp-bpf", "-s0", "-etrace=connect,sendto,sendmsg,sendmmsg"]
    if not shutil.which("unshare") or subprocess.run([*isolated, *traced, "true"]).returncode:
        pytest.skip("needs strace and a network namespace")
    defaults = ["env", "-uVLLM_NO_USAGE_STATS", "-uRAY_USAGE_STATS_ENABLED", "-uVLLM_HOST_IP"]
    yield [*isolated, *traced, "-o", trace, *defaults]
    calls = trace.read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"', calls))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in calls


@pytest.mark.parametrize(
    "name", ["batch_dataset", pytest.param("batch_ray_data_llm", marks=pytest.mark.exhaustive)]
)
def test_example_runs(watched, name):
    example = Path(__file__).parents[2] / f"examples/{name}.py"
    done = subprocess.run([*watched, sys.executable, example], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"(?:found \d+|boxed.*), expected \d+", done.stdout)) == 16, done.stdout


def test_a_local_run_stays_on_this_machine(tmp_path, demo_llm, watched):
    (source := tmp_path / "in.csv").write_text(f'\ufeffid;Text;max_tokens\r\n007;"{QUESTIONS[0]}";16\r\n')
    flags = [
        "--raw",
        "--column",
        "text",
        "--sampler",
        "plain",
        "--seed",
        "3",
        "--max-tokens",
        "8",
        "--n",
        "2",
    ]

    with Run(source, tmp_path / "out", *flags, wrapper=watched) as run:
        assert run.finish() == 0, run.stderr

    rows = pq.read_table(tmp_path / "out").to_pylist()
    assert [(row["id"], row["Text"], row["sample_index"]) for row in rows] == [
        ("007", QUESTIONS[0], n) for n in (0, 1)
    ]
    (output,) = demo_llm.generate(QUESTIONS[0], PrismParams(sampler="plain", seed=3, max_tokens=16, n=2))
    assert [row["generated_text"] for row in rows] == [choice.text for choice in output.outputs]
    check_answers(rows[:1], [output])
    notice, *bars = filter(None, run.stderr.splitlines())
    assert notice.startswith("Rows set their own max_tokens.")
    assert all(line.startswith(("Starting engines", "Generating")) for line in bars), run.stderr
    assert re.search(r"1/1 \[\S+<\S+, .*row", bars[-1])


def test_a_killed_driver_resumes(tmp_path, expected):
    inputs = [{"id": number, "prompt": question} for number, question in enumerate(QUESTIONS)]
    source, output = write_json_lines(tmp_path / "in.jsonl", inputs), tmp_path / "out.jsonl"
    with Run(source, output, *FLAGS, "--batch-size", "1") as run:
        first_file = run.wait_until(run.saved_files)[0]
        started = run.process.children(recursive=True)
        assert engine_processes(run.process) and sum("Agent" in p.cmdline()[0] for p in started) == 2
        run.process.kill()
        # Left alone, Ray's agents would stay for a minute.
        wait_until(lambda: all(map(has_ended, started)), patience_s=45)
        run.finish()
    assert not output.exists()
    num_saved = len(run.saved_files())
    assert 0 < num_saved < len(inputs)
    # A row that was computed again would lose this mark.
    saved = pq.read_table(first_file)
    pq.write_table(saved.set_column(0, "generated_text", [["kept"]]), first_file)

    with Run(source, output, *FLAGS, "--batch-size", "7") as run:
        assert run.finish() == 0, run.stderr

    assert f"({num_saved} from an earlier run): 48 answered, 0 failed" in run.stdout
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert [{"id": row["id"], "prompt": row["prompt"]} for row in rows] == inputs
    (marked,) = [row for row in rows if row["generated_text"] == "kept"]
    marked["generated_text"] = saved["generated_text"][0].as_py()
    check_answers(rows, expected)
    assert set(tmp_path.iterdir()) == {source, output}


class TestOnTwoNodes:
    @pytest.fixture(scope="class")
    @staticmethod
    def address():
        with local_ray(num_cpus=1, num_gpus=0, object_store_memory=1 << 28):
            address = ray.get_runtime_context().gcs_address
            with second_node(address):
                wait_until(lambda: len(ray.nodes()) == 2)
                yield address

    def test_bad_rows_and_a_killed_worker_cost_no_other_row(self, tmp_path, address, expected):
        inputs = [{"messages": user(q)} if n % 2 else {"Prompt": q} for n, q in enumerate(QUESTIONS)]
        inputs[5:5] = [{"Prompt": ""}, {"Prompt": QUESTIONS[0] * 200}, ["not an object"]]
        source, output = write_json_lines(tmp_path / "in.jsonl", inputs), tmp_path / "out.jsonl"
        here = psutil.Process()
        with Run(source, output, *FLAGS, "--address", address, "--workers", "2", "--batch-size", "2") as run:
            run.wait_until(lambda: len(engine_processes(here)) == 2 and run.saved_files())
            workers = engine_processes(here)
            assert len({worker.ppid() for worker in workers}) == 2, "each node's raylet should have one"
            next(iter(workers)).kill()
            run.wait_until(lambda: engine_processes(here).keys() - workers.keys())
            assert run.finish() == 3, run.stderr

        assert "48 answered, 3 failed" in run.stdout
        rows = [json.loads(line) for line in output.read_text().splitlines()]
        check_answers(rows[:5] + rows[8:], expected)
        for row, cause in zip(rows[5:8], ("empty", "1024", "line 8 is not a JSON object"), strict=True):
            assert cause in row["error"]
            assert row["generated_text"] is row["prism"] is None

    @pytest.mark.exhaustive
    def test_settings_that_fit_no_row_stop_the_run(self, tmp_path, address):
        source = write_json_lines(tmp_path / "in.jsonl", [{"prompt": QUESTIONS[0]}])
        with Run(source, tmp_path / "out", *FLAGS, "--address", address, "--max-tokens", "5000") as run:
            assert run.finish() == 2
        assert re.search("an engine could not start: .*the largest max_tokens that fits", run.stderr)
        assert "Traceback" not in run.stderr
        assert list(tmp_path.iterdir()) == [source]

    @pytest.mark.exhaustive
    def test_a_dataset_gains_three_columns(self, address, expected):
        inputs = [
            {"id": f"{n:03d}", "messages": user(q), "seed": 3} for n, q in enumerate([*QUESTIONS[:9], " "])
        ]
        dataset = ray.data.from_items(inputs, override_num_blocks=1)
        with pytest.raises(ValueError, match="found 'id', 'messages'"):
            generate(dataset, DEMO_MODEL, column="question")

        results = generate(dataset, DEMO_MODEL, PrismParams(initial_width=6), batch_size=4, **ENGINE)

        rows = sorted(results.take_all(), key=lambda row: row["id"])
        assert [{"id": row["id"], "messages": row["messages"], "seed": row["seed"]} for row in rows] == inputs
        check_answers(rows[:9], expected[:9])
        assert rows[9]["error"] == "the prompt is empty"
