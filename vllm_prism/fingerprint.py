"""What a run's answers depend on, so that `batch` and `eval` never mix two configurations in one result.

The files and the stated arguments are compared, and a change is refused.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from vllm_prism.config.function import VerifierFunction

# What loading a model may read. A trainer's folder also has logs and the optimizer's state.
_MODEL_FILES = (
    *("*.safetensors", "*model*.bin", "*model*.pt", "*.index.json", "*config.json", "*.py"),
    *("*token*", "*.model", "vocab.*", "merges.txt", "chat_template.*"),
)
# Engine arguments that name more such files, each with the argument that names its revision on the hub.
_OTHER_SOURCES = {
    "prism_verifier_model": None,
    "prism_adapter": None,
    "tokenizer": "tokenizer_revision",
    "hf_config_path": "revision",
}
_CONFIG_FILES = {"tokenizer": "tokenizer_config.json", "prism_adapter": "adapter_config.json"}
_LOCAL_SOURCES = ("generation_config", "chat_template")
# They change no answer. The first are what one changes after running out of memory; the token is a secret.
FREE_ARGUMENTS = {
    *("tensor_parallel_size", "gpu_memory_utilization", "kv_cache_memory_bytes"),
    *("max_num_seqs", "max_num_batched_tokens", "download_dir", "hf_token"),
    *("prism_verifier_timeout", "prism_verifier_concurrency"),
}
_MAX_CHANGES_SHOWN = 4


def file_digest(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def engine_fingerprint(model: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Local files are known by their contents, since they may be moved, or trained again in place."""
    found = _source("model", model, arguments.get("revision"), arguments)
    for name, value in arguments.items():
        if name == "prism_verifier_fn" and value:
            function = VerifierFunction.of(value)
            found |= {f"engine {name}": function, f"source of {name}": function.digest}
        elif name == "prism_verifier_model" and arguments.get("prism_verifier_url"):
            found[f"engine {name}"] = value
        elif name in _OTHER_SOURCES and value:
            found |= _source(name, str(value), arguments.get(_OTHER_SOURCES[name] or ""), arguments)
        elif name in _LOCAL_SOURCES and _is_path(value):
            found |= _local_files(name, Path(value))
        elif name not in FREE_ARGUMENTS and not (name == "revision" and "model commit" in found):
            found[f"engine {name}"] = value
    return json.loads(json.dumps(found, default=str))


def check_loaded(expected: Mapping[str, Any], model: str, arguments: Mapping[str, Any]) -> None:
    """Call once an engine has read its files: that is later than the fingerprint, and may be elsewhere."""
    found = engine_fingerprint(model, arguments)
    # A node may reach the hub where the one that took the fingerprint could not.
    found = {name: value for name, value in found.items() if name in expected or not name.endswith("commit")}
    if changed := changes(expected, found):
        raise ValueError(f"the engine did not load the model that the run began with: {changed}")


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """The first few differences, in words; empty if there are none."""
    names = sorted(name for name in {*before, *now} if before.get(name) != now.get(name))
    return "; ".join(
        f"{name} was {_shown(before.get(name))} and is now {_shown(now.get(name))}"
        for name in names[:_MAX_CHANGES_SHOWN]
    )


def _source(role: str, name: str, revision: str | None, arguments: Mapping[str, Any]) -> dict[str, str]:
    if Path(name).exists():
        return _local_files(role, Path(name))
    from huggingface_hub import hf_hub_download

    try:
        config = hf_hub_download(
            name,
            _CONFIG_FILES.get(role, "config.json"),
            revision=revision,
            token=arguments.get("hf_token"),
        )
    except (OSError, ValueError):
        # vLLM knows other stores, and says what is wrong if it can't find the model either.
        return {role: name}
    return {role: name, f"{role} commit": Path(config).parent.name}


def _local_files(role: str, path: Path) -> dict[str, str]:
    matches = {path}
    if path.is_dir():
        matches = {file for pattern in _MODEL_FILES for file in path.glob(pattern)}
    files = sorted(file for file in matches if file.is_file() and not file.name.startswith("."))
    with ThreadPoolExecutor() as pool:
        digests = pool.map(file_digest, files)
        return {f"{role} file {file.name}": own.hex()[:16] for file, own in zip(files, digests, strict=True)}


def _is_path(value: Any) -> bool:
    # `Path.exists` raises for a template's own text, as too long a name.
    return value not in ("auto", "vllm") and os.path.exists(str(value))  # noqa: PTH110


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)[:80]
