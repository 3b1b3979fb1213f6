"""The flags that say how to read an input file."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_prism.inputs.rows import RowReader

if TYPE_CHECKING:
    from vllm_prism.inputs.source import Source


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Reading the file").add_argument
    add("--column", metavar="NAME", help="The prompt's column, if it is not prompt or messages.")
    add("--system", metavar="TEXT", help="The system prompt of rows that have none.")
    add(
        "--ignore-column",
        action="append",
        default=[],
        metavar="NAME",
        help="A column that is only data, though it is named like a setting. Repeatable.",
    )
    add("--split", metavar="NAME", help="Of a dataset's folder, read only the files with this in their path.")
    add("--encoding", default="utf-8-sig", metavar="NAME", help="Of a text file (default: UTF-8).")
    add("--quoting", choices=["standard", "none"], help="Whether quotes enclose a CSV's cells, or are text.")


def open_source(path: Path, args: argparse.Namespace, split: str | None, **reading: Any) -> "Source":
    """`reading` is further arguments of `RowReader`."""
    from vllm_prism.inputs.source import Source

    stated = {"column": args.column, "system": args.system, "ignored": tuple(args.ignore_column)}
    return Source(path, RowReader(**stated | reading), args.encoding, args.quoting, split)
