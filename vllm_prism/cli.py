"""The `vllm-prism` command. A subcommand's module imports vLLM only once it runs, so help is quick."""

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from vllm_prism.plugin import check_vllm_version

# Each has `add_parser(subcommands)`, and gives its parser a default `run(args) -> exit status`.
_COMMANDS = ("demo.command", "batch.command", "evaluate.command", "viewer.command")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-prism",
        description="PRISM test-time search for masked-diffusion language models.",
        epilog="To serve a model: vllm serve MODEL --sampler prism",
    )
    parser.add_argument("--version", action="version", version=version("vllm-prism"))
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        importlib.import_module(f"vllm_prism.{name}").add_parser(subcommands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    warnings.formatwarning = lambda message, *args, **kwargs: f"vllm-prism: {message}\n"
    try:
        check_vllm_version()
        return args.run(args)
    except (ValueError, OSError) as error:
        if getattr(args, "verbose", False):
            raise
        print(f"vllm-prism: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
