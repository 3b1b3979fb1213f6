"""Full-size checkpoints that take no room: each file has its real header, and a hole for the values."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import _TYPES

from benchmarks.checkpoints import Shape, random_tensors, write_checkpoint
from benchmarks.quantize import SCHEMES, quantize, state_quantization


def write_hollow_checkpoint(shape: Shape, quantization: str | None, folder: Path) -> None:
    write_checkpoint(shape, folder, with_weights=False)
    tensors = random_tensors(shape, "meta")
    if quantization in SCHEMES:
        tensors, _, config = quantize(tensors, quantization)
        state_quantization(folder, config)
    type_names = {dtype: name for name, dtype in _TYPES.items()}
    header, end = {}, 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": type_names[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def read_hollow_tensors(files: list[str], *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """In place of vLLM's reader, which would map the holes."""
    for path in files:
        with Path(path).open("rb") as file:
            (size,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(size))
        for name, entry in header.items():
            yield name, torch.empty(entry["shape"], dtype=_TYPES[entry["dtype"]], device="cpu")
