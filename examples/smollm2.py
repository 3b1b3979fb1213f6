"""Rewrites SmolLM2-135M-Instruct as a Fast-dLLM v2 checkpoint, to try real language with no GPU.

    python examples/smollm2.py smollm2
    vllm serve smollm2 --prism-initial-width 8 --sampler prism

With attention blocks of one token, Fast-dLLM v2 is an ordinary left-to-right language model.
"""

import json
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download() -> Path:
    return Path(snapshot_download(SOURCE, allow_patterns=["*.json", "model.safetensors"]))


def convert(source: Path, folder: Path) -> Path:
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.save_pretrained(folder)
    tensors = load_file(source / "model.safetensors")
    # Qwen2's network is Llama's with three more biases.
    for name in [
        name for name in tensors if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
    ]:
        tensors[name.replace("weight", "bias")] = tensors[name].new_zeros(len(tensors[name]))
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config |= {"architectures": ["Fast_dLLM_QwenForCausalLM"], "model_type": "Fast_dLLM_Qwen", "bd_size": 1}
    # No mask is ever attended to, so any token that a reply has no use for will do.
    config["mask_token_id"] = tokenizer.convert_tokens_to_ids("<empty_output>")
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    convert(download(), Path(sys.argv[1]))
