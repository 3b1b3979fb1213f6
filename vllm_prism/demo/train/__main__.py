"""Train a toy model: `python -m vllm_prism.demo.train --out DIR`. The defaults made the packaged ones."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch

from vllm_prism.demo.pairs import LIST_LENGTH, LIST_LENGTHS
from vllm_prism.demo.train.export import Checkpoint, save_checkpoint
from vllm_prism.demo.train.pairs import recipe as pairs
from vllm_prism.demo.train.sums import recipe as sums

_RECIPES: dict[str, Callable[..., Checkpoint]] = {"pairs": pairs.train, "sums": sums.train}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m vllm_prism.demo.train", description="Train a toy model.")
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="where to write the checkpoint")
    add("--toy", choices=_RECIPES, default="pairs", help="default: %(default)s")
    add("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    add("--steps", type=int, metavar="N", help=f"default: {pairs.STEPS} for pairs, {sums.STEPS} for sums")
    add(
        "--list-length",
        type=int,
        choices=LIST_LENGTHS,
        metavar="N",
        help=f"how many numbers a question of pairs lists; more is harder (default: {LIST_LENGTH})",
    )
    args = parser.parse_args(argv)
    if args.steps is not None and args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    if args.list_length is not None and args.toy != "pairs":
        parser.error("--list-length is for --toy pairs")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out: {error}")

    # Sums split over threads round differently, which would tie the weights to the number of cores.
    torch.set_num_threads(1)
    stated = {name: value for name in ("steps", "list_length") if (value := getattr(args, name)) is not None}
    save_checkpoint(_RECIPES[args.toy](args.seed, **stated), args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
