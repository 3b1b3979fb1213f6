"""Reading, writing and resuming, without Ray. Results are saved here by hand, as a worker would send them."""

import datetime
import decimal
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import user, written
from vllm_prism import DEMO_MODEL, cli
from vllm_prism.batch import writers
from vllm_prism.batch.cluster import place
from vllm_prism.batch.columns import added_schema, joined
from vllm_prism.batch.job import Job, Recipe
from vllm_prism.inputs.json_files import MAX_JSON_DEPTH
from vllm_prism.inputs.rows import RowReader
from vllm_prism.inputs.source import Source

REPORT = {"answer": "1", "settings": {}, "notes": []}
ADDED = {"generated_text": "text", "prism": REPORT, "error": None}


def job_for(source, output, overwrite=False, **settings):
    return Job(Source(source, RowReader()), output, Recipe(DEMO_MODEL, settings), overwrite)


def answer(job, batch_size=2, batches=slice(None)):
    """Save a result for some of the staged batches, and return the numbers of their rows."""
    numbers = []
    for file in job.stage(batch_size)[batches]:
        staged = pq.read_table(file)
        numbers += staged["row"].to_pylist()
        results = [
            [{"error": row["problem"]}]
            if row["problem"]
            else [ADDED | {"prism": json.dumps(REPORT)}] * json.loads(row["request"])["settings"].get("n", 1)
            for row in staged.to_pylist()
        ]
        job.checkpoint.save(joined(staged, results, added_schema(has_samples=True)))
    return numbers


def staged_requests(job):
    return [
        json.loads(text) for file in job.stage(100) for text in pq.read_table(file)["request"].to_pylist()
    ]


def convert(source, output, **options):
    job = job_for(source, output, **options)
    with job.held():
        answer(job, batch_size=1000)
        job.publish()
    return output


@pytest.fixture
def seven(tmp_path):
    return written(tmp_path / "in.csv", "prompt\n" + "".join(f"p{number}\n" for number in range(7)))


@pytest.fixture
def interrupted(seven, tmp_path):
    job = job_for(seven, tmp_path / "out.jsonl", seed=0)
    with job.held():
        assert answer(job, batches=slice(1, None, 2)) == [2, 3, 6]
    return job.checkpoint.folder


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "id;question\n1;a", "no column named 'prompt' or 'messages'; found 'id', 'question'"),
        ("a.csv", "prompt,error\na,b", "a column 'error', which the results would replace"),
        ("a.csv", "prompt,id,id\na,1,2", "2 columns named 'id'"),
        ("a.csv", 'id,prompt\n1,"a\n2,b\n', "line 2 opens a quote"),
        ("a.csv", "prompt\n", "has no rows"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "a", "prism": 1}', "a column 'prism'"),
        ("a.jsonl", '{"prompt": "a", "messages": [{}]}', "line 1: a row has both"),
        ("a.jsonl", "prompt\na", "can be answered: a.jsonl line 1 is not a JSON object"),
        (
            "a.csv",
            "Quiz\n\nid;question\n1;a",
            "found 'id', 'question'. Name the prompt's column with --column",
        ),
        ("a.csv", "prompt,prism_wdith\na,2", "a.csv line 2: prism_wdith: no such setting"),
        ("a.json", '{"system": "Be brief.", "data": [{"prompt": "a"}]}', "has 'system' beside its rows"),
        ("a.json", '{"prompt": {"0": "a", "1": "b"}}', "stored by column"),
        ("a.csv", "subject,body\nHi,Why?", "pass --column body"),
        ("a.parquet", "prompt\na", "can't be read as Parquet"),
        ("a.xlsx", "", "must be a file ending in"),
    ],
)
def test_unusable_input_is_refused_by_cause(tmp_path, capsys, name, text, cause):
    source = written(tmp_path / name, text)
    assert cli.main(["batch", DEMO_MODEL, str(source), str(tmp_path / "out.jsonl")]) == 2
    assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_json_lines_keep_their_spelling(tmp_path):
    line = '{"n": 123456789012345678901234567890.10, "prompt":"\\u00e9", "odd": "\\ud800", "x": NaN}'
    output = convert(written(tmp_path / "in.jsonl", line + "\n{}\nnope"), tmp_path / "out.jsonl")
    first, empty, malformed = output.read_text().splitlines()
    assert first == line[:-1] + ", " + json.dumps(ADDED)[1:]
    assert "no column named" in json.loads(empty)["error"]
    assert "'nope'" in json.loads(malformed)["error"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@given(st.lists(JSON, min_size=1, max_size=4))
def test_any_json_column_survives_parquet(tmp_path_factory, values):
    folder = tmp_path_factory.mktemp("json")
    source = written(folder / "in.jsonl", "\n".join(json.dumps({"prompt": "p", "v": v}) for v in values))
    column = pq.read_table(convert(source, folder / "out"))["v"]
    found = column.to_pylist()
    assert ([v and json.loads(v) for v in found] if column.type == pa.json_() else found) == values


def test_the_deepest_json_survives_parquet(tmp_path):
    value = "[" * (MAX_JSON_DEPTH - 1) + "1" + "]" * (MAX_JSON_DEPTH - 1)
    source = written(tmp_path / "in.jsonl", f'{{"prompt": "p", "v": {value}}}')
    (found,) = pq.read_table(convert(source, tmp_path / "out"))["v"].to_pylist()
    assert str(found) == value


def test_parts_share_a_schema_that_the_last_row_can_change(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "TABLES_PER_PART", 1)
    rows = [{"prompt": "p", "id": n, "mixed": n, "tags": [], "late": None} for n in range(1024)]
    rows.append({"prompt": "p", "id": 2**63 - 1, "mixed": True, "tags": [{"a": "x"}], "late": "007"})
    output = convert(written(tmp_path / "in.jsonl", "\n".join(map(json.dumps, rows))), tmp_path / "out")
    assert len(list(output.iterdir())) == 2
    found = pq.read_table(output).drop_columns(list(ADDED)).to_pylist()
    assert found == [row | {"mixed": json.dumps(row["mixed"])} for row in rows]


def test_parquet_keeps_its_types_and_partitions(tmp_path):
    table = pa.table(
        {
            "prompt": pa.array(["p"]).dictionary_encode(),
            "id": pa.array([2**64 - 1], pa.uint64()),
            "when": pa.array([1_000_000_001], pa.timestamp("ns", "UTC")),
            "day": [datetime.date(2024, 1, 2)],
            "price": [decimal.Decimal("1.10")],
            "blob": [b"\xff"],
        }
    )
    (tmp_path / "in" / "shard=007").mkdir(parents=True)
    pq.write_table(table, tmp_path / "in" / "shard=007" / "0.parquet")
    found = pq.read_table(convert(tmp_path / "in", tmp_path / "out"))
    assert found.drop_columns(list(ADDED)) == table.append_column("shard", [["007"]])
    assert json.loads(convert(tmp_path / "in", tmp_path / "out.jsonl").read_text()) == {
        "prompt": "p",
        "id": 2**64 - 1,
        "when": "1970-01-01 00:00:01.000000001+00:00",
        "day": "2024-01-02",
        "price": "1.10",
        "blob": "/w==",
        "shard": "007",
        **ADDED,
    }


@pytest.mark.parametrize("name", ["out.jsonl", "out"])
def test_finished_output_is_replaced_only_when_asked(seven, tmp_path, name):
    output = convert(seven, tmp_path / name)
    with pytest.raises(FileExistsError, match="--overwrite"):
        job_for(seven, output)
    convert(written(seven, "prompt\nnew"), output, overwrite=True)
    rows = pq.read_table(output).to_pylist() if output.is_dir() else [json.loads(output.read_text())]
    assert [row["prompt"] for row in rows] == ["new"]
    assert set(tmp_path.iterdir()) == {seven, output}


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("in.csv", "must lie apart"),
        (".", "must lie apart"),
        ("notes", "did not write"),
        ("a.csv", "can't write"),
        ("a.XLSX", "can't write"),
    ],
)
def test_overwrite_never_takes_other_files(seven, tmp_path, output, cause):
    written(tmp_path / "notes" / "mine.txt", "")
    with pytest.raises(ValueError, match=cause):
        job_for(seven, tmp_path / output, overwrite=True)


@pytest.mark.parametrize("name", ["out.jsonl", "out"])
def test_each_sample_is_a_row_of_the_output(tmp_path, name):
    lines = [{"custom_id": str(n), "body": {"messages": user("Hi"), "n": n}} for n in (2, 1, 3)]
    lines.insert(2, {"custom_id": "bad", "body": {"input": "Hi"}})
    job = job_for(written(tmp_path / "in.json", json.dumps(lines, indent=2)), output := tmp_path / name)
    with job.held():
        assert answer(job, batch_size=1, batches=slice(1, 2)) == [1]
        assert answer(job, batch_size=3) == [0, 2, 3]
        job.publish()
    rows = (
        pq.read_table(output).to_pylist()
        if output.is_dir()
        else map(json.loads, output.read_text().splitlines())
    )
    assert [(row["custom_id"], row["sample_index"], row["error"] is None) for row in rows] == [
        *[("2", 0, True), ("2", 1, True), ("1", 0, True), ("bad", 0, False)],
        *[("3", index, True) for index in range(3)],
    ]


def test_a_seed_per_row_gives_way_to_a_rows_own(tmp_path):
    source = Source(written(tmp_path / "in.csv", "prompt,seed\na,\na,3\na,\n"), RowReader())
    job = Job(source, tmp_path / "out", Recipe(DEMO_MODEL, {"seed": 10}, has_seed_per_row=True))
    with job.held():
        assert [request["settings"] for request in staged_requests(job)] == [{"seed": s} for s in (10, 3, 12)]


def test_the_user_is_told_how_the_input_was_read(tmp_path):
    turns = json.dumps([*user("Hi"), {"role": "assistant", "content": "Hello"}])
    for split in ("train", "test"):
        written(
            tmp_path / f"in/{split}.tsv", f"Export\nmessages\tSeed\tstop\n{turns}\t1\tx\n{turns}\tone\tx\n"
        )
    notices = "\n".join(job_for(tmp_path / "in", tmp_path / "out").notices)
    for told in (
        "header is test.tsv line 2",
        "own Seed",
        "only data, and do not change a reply: stop",
        "splits test, train",
        "left out of 2",
        "2 row(s) can't be answered, such as test.tsv line 4: seed",
    ):
        assert told in notices


def test_a_resume_stages_only_the_gaps(seven, interrupted, tmp_path):
    job = job_for(seven, tmp_path / "out.jsonl", seed=0)
    with job.held():
        with pytest.raises(ValueError, match="each of the 7 rows once"):
            job.publish()
        assert answer(job, batch_size=3) == [0, 1, 4, 5]
        job.publish()
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 7
    assert not interrupted.exists()


@pytest.mark.parametrize(
    ("file", "text", "flags", "cause"),
    [
        (None, None, ["--seed", "1"], "seed was 0 and is now 1"),
        (None, None, ["--dtype", "float16"], "engine dtype was unset and is now float16"),
        (None, None, ["--n", "65"], "--n must be at most 64"),
        (None, None, ["--n", "2"], "n was unset and is now 2"),
        (None, None, ["--seed-per-row"], "seed-per-row was unset"),
        (None, None, ["--system", "Be brief."], "system was unset"),
        (None, None, ["--raw"], "raw was False and is now True"),
        ("in.csv", "prompt\n" + "q\n" * 7, [], "input was"),
        ("out.jsonl.checkpoint/manifest.json", '{"format_version": 3}', [], "has format 3, not 2"),
        ("out.jsonl.checkpoint/manifest.json", "", [], "is damaged"),
    ],
)
def test_a_resume_of_another_run_is_refused(seven, interrupted, tmp_path, capsys, file, text, flags, cause):
    if file:
        written(tmp_path / file, text)
    assert (
        cli.main(["batch", DEMO_MODEL, str(seven), str(tmp_path / "out.jsonl"), "--seed", "0", *flags]) == 2
    )
    assert cause in capsys.readouterr().err
    assert len(list((interrupted / "results").iterdir())) == 2


def test_two_runs_do_not_share_a_checkpoint(seven, tmp_path):
    first, second = (job_for(seven, tmp_path / "out") for _ in range(2))
    with (
        first.held(),
        pytest.raises(ValueError, match="another run"),
        second.held(),
    ):
        pass


def test_input_edited_during_a_run_is_not_joined_to_old_results(seven, tmp_path):
    job = job_for(seven, tmp_path / "out.jsonl")
    with job.held():
        answer(job)
        written(seven, "prompt\n" + "q\n" * 7)
        with pytest.raises(ValueError, match="changed during the run"):
            job.publish()


@pytest.mark.parametrize(
    ("nodes", "workers", "ranks", "spare_cpus", "expected"),
    [
        ([{"GPU": 8}, {"GPU": 3}, {"CPU": 4}], None, 2, 0, (5, 0, 2)),
        ([{"GPU": 8}], 3, 1, 0, (3, 0, 1)),
        ([{"CPU": 8}], None, 1, 1, (1, 7, 0)),
        ([{"CPU": 8}, {"CPU": 8}], 3, 1, 0, (3, 4, 0)),
        ([{"CPU": 2}], 3, 1, 0, (3, 0, 0)),
    ],
)
def test_workers_are_placed_where_they_fit(nodes, workers, ranks, spare_cpus, expected):
    assert place(nodes, workers, ranks, spare_cpus) == expected


def test_workers_that_would_wait_for_ever_are_refused():
    with pytest.raises(ValueError, match="don't fit"):
        place([{"GPU": 1}, {"GPU": 1}], None, 2, 0)


def test_without_ray_the_command_says_what_to_install():
    hidden = "import sys; sys.modules.update(ray=None, pyarrow=None, vllm=None)"
    code = f"{hidden}; from vllm_prism.cli import main; sys.exit(main(['batch', 'm', 'a.csv', 'b.jsonl']))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 2
    assert "pip install 'ray[data]" in done.stderr
