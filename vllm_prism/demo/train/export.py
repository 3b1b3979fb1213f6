"""Write a trained Llama as a LLaDA checkpoint: the two differ in names and in the attention mask only."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from vllm_prism.demo.train.tokenizer import MAX_SEQUENCE_LENGTH, end_ids
from vllm_prism.models import LLaDAConfig


@dataclass(frozen=True)
class Checkpoint:
    model: LlamaForCausalLM
    tokenizer: PreTrainedTokenizerFast
    search_settings: dict[str, Any]


def save_checkpoint(checkpoint: Checkpoint, directory: Path) -> None:
    model, tokenizer = checkpoint.model, checkpoint.tokenizer
    directory.mkdir(parents=True, exist_ok=True)
    tensors: dict[str, torch.Tensor] = {
        LLaDAConfig.published_name(name): tensor for name, tensor in model.state_dict().items()
    }
    (directory / "model.safetensors").write_bytes(save(tensors, metadata={"format": "pt"}))
    tokenizer.backend_tokenizer.save(str(directory / "tokenizer.json"))
    documents = {
        "config.json": _llada_config(model.config, tokenizer),
        "generation_config.json": {
            "eos_token_id": end_ids(tokenizer),
            "pad_token_id": tokenizer.pad_token_id,
            "prism": checkpoint.search_settings,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": tokenizer.eos_token,
            "pad_token": tokenizer.pad_token,
            "mask_token": tokenizer.mask_token,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            "model_max_length": MAX_SEQUENCE_LENGTH,
            "chat_template": tokenizer.chat_template,
        },
    }
    for name, document in documents.items():
        (directory / name).write_text(json.dumps(document, indent=2) + "\n")


def _llada_config(config: LlamaConfig, tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
    return {
        "architectures": ["LLaDAModelLM"],
        "model_type": "llada",
        "d_model": config.hidden_size,
        "mlp_hidden_size": config.intermediate_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "vocab_size": config.vocab_size,
        "embedding_size": config.vocab_size,
        "max_sequence_length": MAX_SEQUENCE_LENGTH,
        "rms_norm_eps": config.rms_norm_eps,
        "rope_theta": config.to_dict()["rope_parameters"]["rope_theta"],
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "mask_token_id": tokenizer.mask_token_id,
        # The rest is as in LLaDA-8B. Its config class has other defaults, so all are stated.
        "activation_type": "silu",
        "alibi": False,
        "alibi_bias_max": 8.0,
        "attention_dropout": 0.0,
        "attention_layer_norm": False,
        "attention_layer_norm_with_affine": True,
        "bias_for_layer_norm": False,
        "block_group_size": 1,
        "block_type": "llama",
        "embedding_dropout": 0.0,
        "flash_attention": False,
        "include_bias": False,
        "include_qkv_bias": False,
        "init_cutoff_factor": None,
        "init_device": "meta",
        "init_fn": "mitchell",
        "init_std": 0.02,
        "input_emb_norm": False,
        "layer_norm_type": "rms",
        "layer_norm_with_affine": True,
        "mlp_ratio": 4,
        "multi_query_attention": None,
        "precision": "amp_bf16",
        "residual_dropout": 0.0,
        "rope": True,
        "rope_full_precision": True,
        "scale_logits": False,
        "use_cache": False,
        "weight_tying": False,
    }
