"""What the commands share: the flags that shape an engine, and starting one quietly."""

import argparse
import json
import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vllm_prism.config.conventions import Conventions
from vllm_prism.config.flags import add_flags, keyword, stated_flags
from vllm_prism.config.inheritance import resolve
from vllm_prism.config.settings import (
    NEEDS_A_VERIFIER,
    OperatorOptions,
    SettingError,
    Settings,
    checked,
    checked_level,
)

if TYPE_CHECKING:
    from vllm import LLM

_ENGINE_FLAGS = {
    "dtype": str,
    "tensor_parallel_size": int,
    "max_model_len": int,
    "gpu_memory_utilization": float,
}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Engine", "As for vllm serve.")
    for name, kind in _ENGINE_FLAGS.items():
        group.add_argument("--" + name.replace("_", "-"), type=kind, metavar="VALUE")
    group.add_argument(
        "--engine-args", type=json.loads, default={}, metavar="JSON", help="Other arguments of vllm.LLM."
    )
    group.add_argument("--verbose", action="store_true", help="Show the logs of vLLM and other libraries.")
    add_flags(parser)


def search_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The stated `--sampler` and `--prism-*` flags, checked, as arguments of `PrismParams`."""
    stated = stated_flags(args)
    return checked_level({name: stated[name] for name in stated.keys() - OperatorOptions.model_fields.keys()})


def engine_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """The other stated flags, as arguments of `LLM`."""
    if not isinstance(args.engine_args, dict):
        raise ValueError('--engine-args must be a JSON object, such as {"max_num_seqs": 32}')
    stated = stated_flags(args)
    options = checked(OperatorOptions, {name: stated.get(name) for name in OperatorOptions.model_fields})
    arguments = {name: value for name in _ENGINE_FLAGS if (value := getattr(args, name)) is not None}
    arguments |= {keyword(name): value for name, value in options if name in options.model_fields_set}
    return args.engine_args | arguments


def with_defaults(settings: Mapping[str, Any]) -> Settings:
    """As a search would have them, if the model stated none."""
    return resolve({"sampler": "prism", **settings}, [], Conventions())[0]


def check_before_engine(settings: Mapping[str, Any], engine_arguments: Mapping[str, Any]) -> None:
    """Refuse what the engine would, without the wait for its weights."""
    options = checked(
        OperatorOptions, {name: engine_arguments.get(keyword(name)) for name in OperatorOptions.model_fields}
    )
    if with_defaults(settings).verifier == "external" and not options.has_verifier:
        raise SettingError("verifier", NEEDS_A_VERIFIER)


def quieten() -> None:
    """Keep libraries' logs to errors, here and in child processes. Call before vLLM is imported."""
    for name, level in (("VLLM_LOGGING_LEVEL", "ERROR"), ("TRANSFORMERS_VERBOSITY", "error")):
        os.environ.setdefault(name, level)
    # Where a CUDA toolkit is installed and no GPU, importing vLLM has this one warn.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)


def start_engine(model: str, verbose: bool = False, **arguments: Any) -> "LLM":
    if not verbose:
        quieten()
    from vllm import LLM

    arguments.setdefault("use_tqdm_on_load", verbose)
    return LLM(model, **arguments)
