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

from vllm_prism import DEMO_MODEL, cli
from vllm_prism.batch import readers, writers
from vllm_prism.batch.cluster import place
from vllm_prism.batch.job import Job, Recipe
from vllm_prism.batch.prompts import BadRow, PromptColumn
from vllm_prism.batch.readers import Source

CLEAN = [{"id": "007", "prompt": "a, b"}, {"id": "1e3", "prompt": 'two\n"lines"; é'}]
ADDED = {"generated_text": "text", "prism": {"answer": "1"}, "error": None}


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def rows_of(path, **options):
    return list(Source(path, PromptColumn(), **options).rows())


def job_for(source, output, overwrite=False, **settings):
    return Job(Source(source, PromptColumn()), output, Recipe(DEMO_MODEL, settings), overwrite)


def answer(job, batch_size=2, batches=slice(None)):
    """Save a result for some of the staged batches, and return the numbers of their rows."""
    numbers = []
    for file in job.stage(batch_size)[batches]:
        requests = pq.read_table(file).to_pylist()
        numbers += [request["row"] for request in requests]
        results = [request | ADDED | {"prism": json.dumps(ADDED["prism"])} for request in requests]
        job.save(pa.Table.from_pylist(results, pa.schema([*pq.read_schema(file), *writers.RESULT_SCHEMA])))
    return numbers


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
    ("name", "text"),
    [
        ("a.csv", 'id,prompt\n007,"a, b"\n1e3,"two\n""lines""; é"\n'),
        ("a.CSV", '\ufeffid,prompt\r\n007,"a, b"\r\n1e3,"two\n""lines""; é"'),
        ("a.csv", '\n,\nid,prompt\n\n007,"a, b"\n,\n  \n1e3,"two\n""lines""; é"\n\n'),
        ("a.csv", 'id;prompt\n007;a, b\n1e3;"two\n""lines""; é"\n'),
        ("a.csv", 'sep=;\n"id";"prompt";\r007;a, b;\r1e3;"two\n""lines""; é";\r'),
        ("a.csv", 'id, prompt\n007, "a, b"\n1e3, "two\n""lines""; é"\n'),
        ("a.tsv", 'id\tprompt\n007\ta, b\n1e3\t"two\n""lines""; é"\n'),
        ("a.jsonl", "\n".join(map(json.dumps, CLEAN))),
        ("a.jsonl", "\ufeff" + "\r\n \r\n".join(json.dumps(row, ensure_ascii=False) for row in CLEAN)),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    rows = rows_of(written(tmp_path / name, text))
    assert [(row.values, row.problem) for row in rows] == [(values, None) for values in CLEAN]


def test_one_column_keeps_its_commas(tmp_path):
    rows = rows_of(written(tmp_path / "a.csv", 'Prompt\na, b; c\n"d, e"\n""\n'))
    assert [row.values["Prompt"] for row in rows] == ["a, b; c", "d, e", ""]


def test_another_encoding_is_named_not_guessed(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("prompt\né\n".encode("cp1252"))
    with pytest.raises(ValueError, match="--encoding"):
        rows_of(path)
    assert rows_of(path, encoding="cp1252")[0].values == {"prompt": "é"}


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("a.jsonl", '\n{"prompt": "cut\n{"prompt": "ok"}', "a.jsonl line 2 is not a JSON object"),
        ("a.jsonl", '[1]\n{"prompt": "ok"}', "it is a list"),
        ("a.jsonl", "[" * 100_000 + '\n{"prompt": "ok"}', "line 1 is not a JSON object (Stack overflow"),
        ("a.jsonl", '{"a":' * 65 + "1" + "}" * 65 + '\n{"prompt": "ok"}', "nested over 64 deep"),
        ("a.csv", "id,prompt\n1,a, b\n2,ok", "line 2 has more cells than the header"),
        ("a.csv", 'id,prompt\n1,"a" b\n2,ok', "line 2 has a misplaced quote"),
    ],
    ids=range(6),
)
def test_a_malformed_row_spoils_only_itself(tmp_path, name, text, problem):
    bad, good = rows_of(written(tmp_path / name, text))
    assert problem in bad.problem
    assert (good.values["prompt"], good.problem) == ("ok", None)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "id;question\n1;a", "no column named 'prompt' or 'messages'; found 'id', 'question'"),
        ("a.csv", "prompt,error\na,b", "a column 'error', which the results would replace"),
        ("a.csv", "prompt,id,id\na,1,2", "2 columns named 'id'"),
        ("a.csv", 'id,prompt\n1,"a\n2,b\n', "line 2 opens a quote"),
        ("a.csv", "prompt\n", "has no rows"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "a", "prism": 1}', "a column 'prism'"),
        ("a.jsonl", '{"prompt": "a", "messages": [{}]}', "choose one with --column"),
        ("a.jsonl", "prompt\na", "no row can be read as JSON Lines"),
        ("a.json", '[\n{"prompt": "a"}\n]', "a JSON document"),
        ("a.parquet", "prompt\na", "can't be read as Parquet"),
        ("a.xlsx", "", "must be a file ending in"),
    ],
)
def test_unusable_input_is_refused_by_cause(tmp_path, capsys, name, text, cause):
    source = written(tmp_path / name, text)
    assert cli.main(["batch", DEMO_MODEL, str(source), str(tmp_path / "out.jsonl")]) == 2
    assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_an_endless_line_is_refused(tmp_path):
    with pytest.raises(ValueError, match="line 1 has over 16,777,216 characters"):
        rows_of(written(tmp_path / "a.jsonl", "x" * (readers.MAX_LINE_CHARACTERS + 1)))


def test_a_folder_is_read_in_order_of_name(tmp_path):
    for name in ("b.csv", "a/z.csv", ".hidden/a.csv", "_SUCCESS", "README.md"):
        written(tmp_path / name, f"prompt\n{name}")
    source = Source(tmp_path, PromptColumn())
    assert [row.values["prompt"] for row in source.rows()] == ["a/z.csv", "b.csv"]
    assert source.skipped == [tmp_path / "README.md"]
    written(tmp_path / "c.jsonl", "{}")
    with pytest.raises(ValueError, match="mixes CSV and JSON Lines"):
        Source(tmp_path, PromptColumn())


def test_prompts_are_found_and_read():
    messages = [{"role": "user", "content": "hi"}]
    assert PromptColumn().read({" Prompt ": "hi", "messages": None}) == "hi"
    assert PromptColumn().read({"MESSAGES": json.dumps(messages)}) == messages
    assert PromptColumn().read({"prompt": [messages[0] | {"name": None}]}) == messages
    assert PromptColumn("Q").read({"q": "no", "Q": "yes", "prompt": "no"}) == "yes"
    with pytest.raises(ValueError, match="--raw"):
        PromptColumn(raw=True).check(["messages"])


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": " \n"}, "empty"),
        ({"prompt": None}, "empty"),
        ({"prompt": 0}, "not int"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"id": 1}, "found 'id'"),
        ({"messages": "hi"}, "not JSON"),
        ({"messages": ["hi"]}, "a list of objects"),
        ({"messages": [{"role": "user", "content": ""}]}, "empty"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "must be text"),
    ],
)
def test_an_unusable_prompt_is_a_bad_row(row, problem):
    with pytest.raises(BadRow, match=problem):
        PromptColumn().read(row)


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
    value = "[" * (readers.MAX_JSON_DEPTH - 1) + "1" + "]" * (readers.MAX_JSON_DEPTH - 1)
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
    ],
)
def test_overwrite_never_takes_other_files(seven, tmp_path, output, cause):
    written(tmp_path / "notes" / "mine.txt", "")
    with pytest.raises(ValueError, match=cause):
        job_for(seven, tmp_path / output, overwrite=True)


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
    assert "pip install 'vllm-prism[ray]'" in done.stderr
