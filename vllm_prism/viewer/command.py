"""`vllm-prism trace`."""

import argparse
import os
from pathlib import Path
from typing import Any

from vllm_prism.launch import (
    add_engine_flags,
    check_before_engine,
    engine_arguments,
    search_settings,
    start_engine,
)


def add_parser(subcommands: Any) -> None:
    summary = "Answer one question, and write a page that shows the search step by step."
    parser = subcommands.add_parser(
        "trace", help=summary, description=summary, usage="%(prog)s MODEL QUESTION [--out FILE] [options]"
    )
    parser.add_argument("model", metavar="MODEL", help="A checkpoint's hub name or path.")
    parser.add_argument("message", metavar="QUESTION", help="Sent as one user message.")
    parser.add_argument(
        "--out", type=Path, default=Path("search.html"), metavar="FILE", help="Default: %(default)s."
    )
    add_engine_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    settings, arguments = search_settings(args), engine_arguments(args)
    check_before_engine(settings, arguments)
    if not settings.setdefault("trace", True):
        raise ValueError("--no-prism-trace would leave the page nothing to show")
    if not args.message.strip():
        raise ValueError("the question is empty")
    if args.out.is_dir():
        raise ValueError(f"--out {args.out} is a directory; name a file, such as {args.out / 'search.html'}")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(args.out if args.out.exists() else args.out.parent, os.W_OK):
        raise ValueError(f"--out {args.out} can't be written")

    llm = start_engine(args.model, args.verbose, **arguments)
    from vllm_prism import PrismParams, report
    from vllm_prism.viewer.page import render_page

    messages: list[Any] = [{"role": "user", "content": args.message}]
    [output] = llm.chat(messages, PrismParams(**settings), use_tqdm=False)
    added = llm.get_tokenizer().added_tokens_decoder.values()  # type: ignore[attr-defined]
    page = render_page(args.message, report(output), [token.content for token in added if token.special])
    args.out.write_text(page, encoding="utf-8")
    print(f"Wrote {args.out}")
    return 0
