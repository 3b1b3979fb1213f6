"""Files as people save them."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import written
from vllm_prism.inputs import json_files
from vllm_prism.inputs.records import MAX_ROW_CHARACTERS
from vllm_prism.inputs.rows import RowReader
from vllm_prism.inputs.source import Source

CLEAN = [{"id": "007", "prompt": "a, b"}, {"id": "1e3", "prompt": 'two\n"lines"; é'}]
TABLE = 'id,prompt\n007,"a, b"\n1e3,"two\n""lines""; é"\n'


def rows_of(path, column=None, **options):
    return list(Source(path, RowReader(column), **options).rows())


def prompts_of(path, **options):
    return [row.problem or row.values["prompt"] for row in rows_of(path, **options)]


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
        ("a.csv", 'id,prompt\n007,"a, b",\n1e3,"two\n""lines""; é",\n'),
        ("a.csv", "Our prompts\n" + TABLE),
        ("a.csv", "Our prompts,\nSaved on Monday, at noon\n" + TABLE),
        ("a.csv", "Saved,Monday\n\n" + TABLE),
        ("a.csv.GZ", gzip.compress(TABLE.encode(), mtime=0)),
        ("a.jsonl.gz", b"".join(gzip.compress(json.dumps(row).encode() + b"\n", mtime=0) for row in CLEAN)),
        ("a.json", json.dumps(CLEAN)),
        ("a.jsonl", "\ufeff" + json.dumps(CLEAN, indent=2).replace("\n", "\r\n")),
        ("a.json", "\n".join(json.dumps(row, indent=2) for row in CLEAN)),
        ("a.json", json.dumps({"authors": [{"name": "x"}], "data": CLEAN})),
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
        ("a.csv", "id,prompt\nid,prompt\n2,ok", "line 2 repeats the header"),
        ("a.csv", 'id,prompt\n1,"a" b\n2,ok', "line 2 has a misplaced quote"),
    ],
    ids=range(7),
)
def test_a_malformed_row_spoils_only_itself(tmp_path, name, text, problem):
    bad, good = rows_of(written(tmp_path / name, text))
    assert problem in bad.problem
    assert (good.values["prompt"], good.problem) == ("ok", None)


def test_an_endless_line_is_refused(tmp_path):
    with pytest.raises(ValueError, match="line 1 has over 16,777,216 characters"):
        rows_of(written(tmp_path / "a.jsonl", "x" * (MAX_ROW_CHARACTERS + 1)))


def test_a_folder_is_read_in_order_of_name(tmp_path):
    for name in ("b.csv", "a/z.csv", ".hidden/a.csv", "_SUCCESS", "README.md"):
        written(tmp_path / name, f"prompt\n{name}")
    source = Source(tmp_path, RowReader())
    assert [row.values["prompt"] for row in source.rows()] == ["a/z.csv", "b.csv"]
    assert list(source.notices) == [f"Skipping {tmp_path / 'README.md'}: it is not data."]
    written(tmp_path / "c.jsonl", "{}")
    with pytest.raises(ValueError, match="mixes CSV and JSON"):
        Source(tmp_path, RowReader())


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.txt"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf_16_is_named_as_the_cause(tmp_path, name, encoding):
    text = {"a.csv": "prompt\nhi", "a.txt": "hi"}.get(name, '{"prompt": "hi"}')
    path = written(tmp_path / name, text.encode(encoding))
    with pytest.raises(ValueError, match="--encoding utf-16"):
        rows_of(path)
    assert prompts_of(path, encoding=encoding) == ["hi"]


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        (
            '"To be, or not"\r\n\r\nName a system, prompt, token\nprompt\n  a\tb',
            ['"To be, or not"', "Name a system, prompt, token", "prompt", "  a\tb"],
        ),
        ("prompt\na, b", ["a, b"]),
        ("Saved by Excel\nid\tprompt\n1\ta, b", ["a, b"]),
        ('["a", "b"]', ['["a", "b"]']),
    ],
)
def test_plain_text_has_a_prompt_a_line_unless_it_has_a_header(tmp_path, text, prompts):
    assert prompts_of(written(tmp_path / "a.txt", text)) == prompts


def test_an_array_may_hold_bare_prompts(tmp_path):
    assert prompts_of(written(tmp_path / "a.json", '["a", "b"]')) == ["a", "b"]


def test_tsv_whose_quotes_may_be_text_is_refused_with_advice_that_works(tmp_path):
    path = written(tmp_path / "a.tsv", 'id\tprompt\n1\t"To be or not\n2\tsecond\n3\ta board of 12"\n')
    with pytest.raises(ValueError, match=r"a\.tsv line 2 opens a quote that joins 3 lines.*--quoting none"):
        rows_of(path)
    assert prompts_of(path, quoting="none") == ['"To be or not', "second", 'a board of 12"']
    assert prompts_of(path, quoting="standard") == ["To be or not\n2\tsecond\n3\ta board of 12"]
    assert prompts_of(written(path, 'id\tprompt\n1\t"def f():\n\treturn 1"')) == ["def f():\n\treturn 1"]


@pytest.mark.parametrize("before", ["", "1,Why?,\n", "1,Why?,easy\n"])
def test_a_comma_without_quotes_never_shortens_a_prompt(tmp_path, before):
    *_, last = prompts_of(written(tmp_path / "a.csv", f"id,prompt,note\n{before}2,Add 5, then 6,\n"))
    assert "has more cells than the header (4, not 3); put quotes around" in last


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "a.csv",
            "question,kind\nWhy?,text\nHow?,prompt\nWho?,text",
            "line 3 looks like the header, and so does line 1",
        ),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt":\n b}]', "a.json line 4 is not valid JSON"),
        ("a.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3 is not valid JSON: Expecting ','"),
        ("a.json", '[\n{"prompt": "a"},', "line 2 is not valid JSON"),
        ("a.json", '[{"a":' * 100_000, "line 1 is not valid JSON"),
        ("a.json", '[{"a": "' + "x" * MAX_ROW_CHARACTERS + '"}]', "its row has over 16,777,216 characters"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "a"}\n' * 99)[:-9], "a.jsonl.gz can't be read"),
        ("a.jsonl.gz", '{"prompt": "a"}', "a.jsonl.gz can't be read"),
        ("a.arrow", "prompt\na", "can't be read as Arrow"),
    ],
    ids=range(9),
)
def test_a_file_whose_rows_cannot_be_told_apart_is_refused(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=cause):
        rows_of(written(tmp_path / name, content))


@given(
    st.lists(
        st.fixed_dictionaries({"prompt": st.text(), "n": st.integers() | st.lists(st.none())}), min_size=1
    ),
    st.sampled_from([None, 0, 2]),
    st.integers(8, 40),
)
def test_an_array_is_the_same_wherever_its_chunks_end(tmp_path_factory, rows, indent, chunk):
    text = json.dumps(rows, indent=indent, ensure_ascii=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_CHUNK_CHARACTERS", chunk)
        found = rows_of(written(tmp_path_factory.mktemp("json") / "a.json", text))
    assert [row.values for row in found] == [json.loads(row.json_text) for row in found] == rows
    assert not any("\n" in row.json_text for row in found)


@pytest.mark.parametrize(
    "name", ["data/{}-00000-of-00001.parquet", "{}/data-00000-of-00001.arrow", "{}.jsonl"]
)
def test_a_downloaded_dataset_is_read_without_its_metadata(tmp_path, name):
    for split in ("train", "test"):
        file = written(tmp_path / name.format(split), json.dumps({"question": split}))
        table = pa.table({"question": [split]})
        if file.suffix == ".parquet":
            pq.write_table(table, file)
        elif file.suffix == ".arrow":
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write(table)
    written(tmp_path / "test/dataset_info.json", json.dumps({"features": {"question": {}}}, indent=2))
    written(tmp_path / "dataset_dict.json", '{"splits": ["train", "test"]}')
    written(tmp_path / "LICENSE.txt", "MIT")
    assert Source(tmp_path, RowReader("question")).splits() == ["test", "train"]
    assert [row.values["question"] for row in rows_of(tmp_path, "question")] == ["test", "train"]
    assert [row.values["question"] for row in rows_of(tmp_path, "question", split="train")] == ["train"]
    with pytest.raises(ValueError, match="--split dev"):
        rows_of(tmp_path, split="dev")
