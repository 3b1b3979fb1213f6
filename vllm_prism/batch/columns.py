"""The columns that a batch adds to its input."""

from collections.abc import Collection
from typing import Any

import pyarrow as pa

# The result columns of each sample of one row. A row that was refused has one, with the error.
Samples = list[dict[str, Any]]

RESULT_SCHEMA = pa.schema((name, pa.string()) for name in ("generated_text", "prism", "error"))
# Only where a row can have several samples, each of which is a row of the output.
SAMPLE_INDEX = pa.field("sample_index", pa.int32())


def added_schema(has_samples: bool) -> pa.Schema:
    return RESULT_SCHEMA.append(SAMPLE_INDEX) if has_samples else RESULT_SCHEMA


def check_no_clash(columns: Collection[str], has_samples: bool) -> None:
    for name in added_schema(has_samples).names:
        if name in columns:
            raise ValueError(f"the input has a column {name!r}, which the results would replace; rename it")


def joined(rows: pa.Table, results: list[Samples], added: pa.Schema) -> pa.Table:
    """Each row beside each of its results."""
    numbered = [own | {SAMPLE_INDEX.name: index} for samples in results for index, own in enumerate(samples)]
    if len(numbered) > len(rows):
        rows = rows.take([number for number, samples in enumerate(results) for _ in samples])
    columns = rows.columns + pa.Table.from_pylist(numbered, added).columns
    return pa.table(columns, schema=pa.schema([*rows.schema, *added]))
