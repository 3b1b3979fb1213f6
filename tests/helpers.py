import functools
import json
import shutil
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerFast

from benchmarks.checkpoints import family_of
from vllm_prism import PrismParams, report
from vllm_prism.decoding.rows import Row
from vllm_prism.decoding.vocabulary import Vocabulary
from vllm_prism.engine.forward_builder import ForwardBuilder, RowOptions

GOLDEN = Path(__file__).parent / "golden"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The engine's slowest tests take only the first four.
FAMILIES = ("llada", "dream", "llada2", "fast_dllm")
ALL_FAMILIES = (*FAMILIES, "sdar", "llada_moe", "qwen3_bd3lm", "qwen2_mdlm")


def user(text):
    return [{"role": "user", "content": text}]


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@functools.cache
def load_vocabulary(family):
    """A golden checkpoint's tokenizer, and our vocabulary of it."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(GOLDEN / family)
    config = family_of(family).from_pretrained(GOLDEN / family)
    return tokenizer, Vocabulary(tokenizer, *config.control_ids(tokenizer))


def ask(llm, question, /, **settings):
    """The output and report of one chat turn."""
    (output,) = llm.chat(user(question), params=PrismParams(**settings), use_tqdm=False)
    return output, report(output)


def complete(llm, prompt, **settings):
    prompt = prompt if isinstance(prompt, str) else {"prompt_token_ids": list(prompt)}
    (output,) = llm.generate(prompt, params=PrismParams(**settings), use_tqdm=False)
    return output, report(output)


def texts(outputs):
    return [[candidate.text for candidate in report(output).candidates] for output in outputs]


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def runner_of(llm):
    return llm.llm_engine.model_executor.driver_worker.model_runner


def every_page_is_free(llm):
    pool = scheduler_of(llm).pool
    return pool.get_num_free_blocks() == pool.num_gpu_blocks - 1 and not any(b.ref_cnt for b in pool.blocks)


def copy_checkpoint(family, parent, **config_changes):
    folder = shutil.copytree(GOLDEN / family, parent / family, ignore=shutil.ignore_patterns("expected.*"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    return folder


@torch.inference_mode()
def logits_of(llm, tokens, block_length=32):
    """The logits at every position, from the engine's own runner."""
    runner, batch, row = (
        runner_of(llm),
        ForwardBuilder(4096),
        Row.whole(tokens, read=0, reply_start=len(tokens)),
    )
    row.reads, family = row.positions, llm.model_config.hf_config.conventions
    batch.add(
        row,
        None,
        RowOptions(
            attention_block=family.attention_block(block_length), aligns_to_reply=family.aligns_to_reply
        ),
        None,
    )
    hidden = runner.execution.path.hidden_states(batch.pack(), runner._memory)
    return runner.model.compute_logits(hidden)[: len(tokens)].cpu()
