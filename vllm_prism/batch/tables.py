"""The input as Arrow tables of one schema, with no value changed to make it fit."""

import contextlib
import io
import itertools
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vllm_prism.inputs.source import ROWS_PER_TABLE, Source

# For a column that no one Parquet type can hold.
_JSON_TEXT = pa.json_()
_MISFITS = (pa.ArrowException, OverflowError, UnicodeError, RecursionError, OSError)


def common_schema(source: Source) -> pa.Schema:
    """Reads the whole input, since its last row can change a column's type."""
    if source.is_columnar:
        schemas = dict.fromkeys(table.schema.remove_metadata() for table in source.tables())
        try:
            merged = pa.unify_schemas(list(schemas))
        except pa.ArrowException as error:
            raise ValueError(f"the files in {source.path} disagree on a column's type: {error}") from None
        return merged if len(schemas) == 1 else pa.schema(field.with_nullable(True) for field in merged)

    types: dict[str, pa.DataType] = {}
    for name, values in _column_pieces(source):
        types[name] = _widened(types.get(name, pa.null()), values)
    for name, values in _column_pieces(source):
        if types[name] != _JSON_TEXT and not _survives(values, types[name]):
            types[name] = _JSON_TEXT
    return pa.schema(types)


def tables(source: Source, schema: pa.Schema) -> Iterator[pa.Table]:
    if source.is_columnar:
        for table in source.tables():
            present = table.column_names
            columns = [table[f.name] if f.name in present else pa.nulls(len(table), f.type) for f in schema]
            yield pa.table(columns, schema=schema)
        return
    for rows in itertools.batched(source.rows(), ROWS_PER_TABLE):
        yield pa.table(
            [_array([row.values.get(f.name) for row in rows], f.type) for f in schema], schema=schema
        )


def _column_pieces(source: Source) -> Iterator[tuple[str, list[Any]]]:
    for rows in itertools.batched(source.rows(), ROWS_PER_TABLE):
        for name in dict.fromkeys(name for row in rows for name in row.values):
            yield name, [row.values.get(name) for row in rows]


def _widened(known: pa.DataType, values: list[Any]) -> pa.DataType:
    with contextlib.suppress(*_MISFITS):
        schemas = [pa.schema({"column": kind}) for kind in (known, pa.infer_type(values))]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    return _JSON_TEXT


def _survives(values: list[Any], kind: pa.DataType) -> bool:
    with contextlib.suppress(*_MISFITS):
        file = io.BytesIO()
        pq.write_table(pa.table({"column": pa.array(values, kind)}), file)
        return _spelling(pq.ParquetFile(file).read()["column"].to_pylist()) == _spelling(values)
    return False


def _spelling(values: list[Any]) -> str:
    """Equal where JSON sees no difference: 1 is 1.0, but not true."""
    return json.dumps(json.loads(json.dumps(values), parse_int=float), sort_keys=True)


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == _JSON_TEXT:
        values = [None if value is None else json.dumps(value) for value in values]
    return pa.array(values, kind)
