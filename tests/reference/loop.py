"""PRISM as a plain loop: no engine, no pages, no shared rows. The tests' oracle and the benchmarks' baseline.

Of the package it uses only the random numbers, which a seeded comparison has to share, and the box finder.
With `cache="exact"` it runs all trajectories through the whole model at each step, as one batch. In the
cached modes each trajectory has a dense cache of its own.
"""

import copy
import math
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import groupby, pairwise
from types import SimpleNamespace

import numpy as np
import torch
from transformers import PreTrainedTokenizerFast

from tests.reference.network import Network
from vllm_prism.answers.boxes import has_boxed_answer
from vllm_prism.config.verifier_prompts import UNFINISHED
from vllm_prism.decoding.seeds import derive, token_uniforms


@dataclass(eq=False)
class Path:
    seed: int
    tokens: list
    sureness: dict = field(default_factory=dict)
    cache: dict = field(default_factory=dict)
    seen: list | None = None
    block: range | None = None
    steps: int = 0
    steps_in_block: int = 0
    in_doubt: bool = False
    guesses: int = 0
    guess: list | None = None


class PlainLoop:
    def __init__(self, path, dtype=torch.float32, device="cpu", tensors=None):
        self.network = Network(path, dtype, device, tensors)
        self.tokenizer = tokenizer = PreTrainedTokenizerFast.from_pretrained(path)
        added = tokenizer.get_added_vocab()
        self.mask = next(
            added[name] for name in ("<|mdm_mask|>", "<|mask|>", "|<MASK>|", "<|MASK|>") if name in added
        )
        self.end_of_turn = next(
            added[name] for name in ("<|eot_id|>", "<|im_end|>", "<|role_end|>") if name in added
        )
        self.also_ends = [added["<|endoftext|>"]] * self.network.config["model_type"].startswith("a2d")
        self.banned = [self.mask, *range(len(tokenizer), self.network.config["vocab_size"])]
        self.yes, self.no = (
            [ids[0] for form in forms for space in ("", " ") if len(ids := self.encode(space + form)) == 1]
            for forms in (("Yes", "yes", "YES"), ("No", "no", "NO"))
        )

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def chat(self, text):
        messages = [{"role": "user", "content": text}]
        return self.encode(
            self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        )

    def search(self, prompt, question, settings, ignore_eos=False):
        """`settings` is a report's. Returns the candidates' texts and scores, and what they cost."""
        self.s = s = SimpleNamespace(**settings)
        self.start, self.question, self.ignore_eos = len(prompt), question, ignore_eos
        self.length = len(prompt) + s.max_tokens
        if self.network.block_causal:
            self.seen_together = self.network.config.get("bd_size", s.block_length)
            self.origin = self.start if self.network.is_bd3lm else 0
            if not self.network.is_bd3lm:
                self.length = math.ceil(self.length / self.seen_together) * self.seen_together
        self.clock_blocks = math.ceil(s.prune_after / s.block_length)
        self.blocks = self.all_blocks()
        canvas = [*prompt, *[self.mask] * (self.length - len(prompt))]
        paths = [Path(derive(s.seed, 0, index), canvas[:]) for index in range(s.initial_width)]
        result = SimpleNamespace(texts=[], scores=[], nfe=0, verifier_calls=0)

        assert not s.quorum, "the plain loop finishes every trajectory"
        assert not s.with_greedy or s.initial_width == 1, "the plain loop samples every trajectory"
        paths = (self.thin_in_window if s.prune_at == "window" else self.thin_after_block)(paths, result)
        while paths:
            paths = self.advance(paths, result, is_refining=True)
        if s.initial_width > 1:
            result.verifier_calls += len(result.texts)
            result.scores = self.verify(result.texts)
        return result

    def thin_in_window(self, paths, result):
        s = self.s
        steps = self.clock_blocks * s.steps_per_block
        refine_at, thin_at = (math.ceil(Fraction(str(share)) * steps) for share in s.window)
        last_thinning = max(1, steps - refine_at) if s.initial_width > s.final_width else 0
        last_prune = -math.inf
        for step in range(1, last_thinning + 1):
            t, target = steps + 1 - step, math.inf
            if step == last_thinning:
                target = s.final_width
            elif refine_at < t <= thin_at and step - last_prune >= s.prune_interval:
                target = max(math.ceil(s.initial_width * s.decay ** -(thin_at - t) - 1e-9), s.final_width)
            paths = paths and self.advance(paths, result, refresh=len(paths) > target)
            if len(paths) > target:
                paths, last_prune = self.prune(paths, target, result), step
        return paths

    def thin_after_block(self, paths, result):
        s = self.s
        while len(paths) > s.final_width:
            first = slice(self.start, self.start + self.clock_blocks * s.block_length)
            if behind := [path for path in paths if self.mask in path.tokens[first]]:
                unfinished = self.advance(behind, result)
                paths = [path for path in paths if path not in behind or path in unfinished]
            elif len(paths := self.advance(paths, result, refresh=True)) > s.final_width:
                paths = self.prune(paths, s.final_width, result)
        return paths

    def advance(self, paths, result, is_refining=False, refresh=False):
        """Takes one step, and returns the paths that have not finished."""
        is_early = is_refining or self.s.early_commit == "always"
        result.nfe += len(paths)
        self.step(paths, self.s.commit_threshold if is_early else 1.0, refresh)
        texts = [self.finished_text(path.tokens) for path in paths]
        result.texts += [text for text in texts if text is not None]
        return [path for path, text in zip(paths, texts, strict=True) if text is None]

    def all_blocks(self):
        starts = set(range(self.start, self.length, self.s.block_length))
        if self.network.block_causal:
            offsets = {self.network.shift, *range(0, self.seen_together, self.s.block_length)}
            starts = {p for p in range(self.length) if (p - self.origin) % self.seen_together in offsets}
        return [range(*ends) for ends in pairwise([*sorted(starts), self.length])]

    def step(self, paths, threshold, refresh):
        s, shift = self.s, self.network.shift
        for path in paths:
            path.steps += 1
            first = path.tokens.index(self.mask, self.start)
            if (block := next(block for block in self.blocks if first in block)) != path.block:
                path.block, path.steps_in_block = block, 0
        masks = [[p for p in path.block if p >= self.start and path.tokens[p] == self.mask] for path in paths]
        if s.cache == "exact":
            logits = self.batched(
                [path.tokens[: self.visible(path)] for path in paths], lambda length: self.start
            )
        else:
            logits = [self.cached(path, own, refresh) for path, own in zip(paths, masks, strict=True)]

        wanted = torch.cat([own[torch.tensor(at) - shift] for own, at in zip(logits, masks, strict=True)])
        seeds = np.repeat(np.array([path.seed for path in paths], np.uint64), list(map(len, masks)))
        steps = np.repeat([path.steps for path in paths], list(map(len, masks)))
        uniforms = token_uniforms(seeds, steps, np.concatenate(masks) - shift)
        rows = iter(self.sample(wanted, torch.from_numpy(uniforms).to(wanted.device)))
        for path, positions, own in zip(paths, masks, logits, strict=True):
            self.commit(path, {position: next(rows) for position in positions}, threshold)
            if refresh:
                best = (
                    own.index_fill(1, torch.tensor(self.banned, device=own.device), -math.inf)
                    .argmax(1)
                    .tolist()
                )
                path.guess = [
                    best[p - shift] if p >= self.start and token == self.mask else token
                    for p, token in enumerate(path.tokens[: max(self.visible(path), path.block.stop)])
                ]

    def commit(self, path, options, threshold):
        s = self.s
        quota = s.block_length // s.steps_per_block + (
            path.steps_in_block < s.block_length % s.steps_per_block
        )
        if self.network.config["model_type"].startswith("a2d"):
            quota = round(len(options) / max(1, s.steps_per_block - path.steps_in_block))
        order = sorted(options, key=lambda position: (-options[position][s.commit_by], position))
        probability = "sampled" if s.commit_by == "sampled" else "top"
        for rank, position in enumerate(order):
            if rank < max(quota, 1) or (threshold < 1 and options[position][probability] > threshold):
                path.tokens[position] = int(options[position]["token"])
                path.sureness[position] = options[position]["entropy" if s.remask_by == "entropy" else "top"]
        path.steps_in_block += 1

    def visible(self, path):
        if not self.network.block_causal:
            return self.length if self.s.horizon == -1 else min(self.length, path.block.stop + self.s.horizon)
        num_blocks = math.ceil((path.block.stop - self.network.shift - self.origin) / self.seen_together)
        return min(self.length, self.origin + num_blocks * self.seen_together)

    def batched(self, rows, reply_start):
        logits = {}
        for length, same in groupby(
            sorted(range(len(rows)), key=lambda i: len(rows[i])), lambda i: len(rows[i])
        ):
            same = list(same)
            output = self.network(
                torch.tensor([rows[index] for index in same]),
                self.s.block_length,
                reply_start=reply_start(length),
            )
            logits.update(zip(same, output, strict=True))
        return [logits[index] for index in range(len(rows))]

    def cached(self, path, masks, refresh):
        shift, is_shared = self.network.shift, self.s.cache == "shared"

        def run(positions):
            positions = sorted(positions)
            tokens = torch.tensor([[path.tokens[position] for position in positions]])
            computed = self.network(tokens, positions=positions, cache=path.cache)[0]
            logits = computed.new_zeros(self.length, computed.shape[1]).index_copy(
                0, torch.tensor(positions), computed
            )
            top = (
                logits[torch.tensor(masks) - shift]
                .softmax(1)
                .index_fill(1, torch.tensor(self.banned), 0)
                .max()
            )
            path.in_doubt = top.item() < self.s.refresh_below
            return logits

        refresh = refresh or not path.steps_in_block or path.guesses >= self.s.refresh_after
        if not refresh:
            changed = [position for position in path.block if path.tokens[position] != path.seen[position]]
            logits = run(
                {
                    *(masks + changed if is_shared else path.block),
                    *(p - shift for p in (masks if is_shared else path.block)),
                }
            )
        if refresh or path.in_doubt:
            if path.cache and path.cache[0][0].shape[2] != self.visible(path):
                path.cache = {}
            logits = run(range(self.start - shift if is_shared and path.cache else 0, self.visible(path)))
        path.guesses = path.guesses + 1 if path.in_doubt else 0
        path.seen = path.tokens[:]
        return logits

    def sample(self, logits, uniforms):
        s, logits = self.s, logits.double()
        probabilities = logits.softmax(1)
        entropy = torch.special.entr(probabilities).sum(1)
        probabilities[:, self.banned], logits[:, self.banned] = 0, -math.inf
        top, runner_up = probabilities.topk(2).values.T
        tokens = logits.argmax(1)
        if s.temperature:
            weights = (logits / s.temperature).softmax(1)
            if s.min_p or s.top_k > 0 or s.top_p < 1:
                weights = self.filtered(weights)
            size = 2 ** math.ceil(math.log2(weights.shape[1]) / 2)
            groups = torch.nn.functional.pad(weights, (0, -weights.shape[1] % size)).unflatten(1, (-1, size))
            group = pick(groups.sum(2), uniforms[0])
            tokens = group * size + pick(groups[torch.arange(len(groups)), group], uniforms[1])
        sampled = probabilities.gather(1, tokens[:, None])[:, 0]
        names = "token", "top", "entropy", "margin", "sampled"
        columns = torch.stack([tokens, top, -entropy, top - runner_up, sampled], 1).tolist()
        return [dict(zip(names, row, strict=True)) for row in columns]

    def filtered(self, weights):
        s = self.s
        ranked, order = weights.sort(descending=True)
        ranked[ranked < s.min_p * ranked[:, :1]] = 0
        if s.top_k > 0:
            ranked[:, s.top_k :] = 0
        ranked[ranked.cumsum(1) - ranked >= s.top_p * ranked.sum(1, keepdim=True)] = 0
        return weights.scatter(1, order, ranked)

    def finished_text(self, tokens, force=False):
        answer = [*tokens[self.start : self.start + self.s.max_tokens], self.mask]
        answer = answer[: answer.index(self.mask)]
        is_finished = force or len(answer) == self.s.max_tokens
        if not self.ignore_eos:
            ends = [
                i
                for i, token in enumerate(answer)
                if token in (self.end_of_turn, self.tokenizer.eos_token_id, *self.also_ends)
            ]
            answer, is_finished = (answer[: ends[0]], True) if ends else (answer, is_finished)
            if self.s.task == "math" and has_boxed_answer(self.decode(answer)):
                while has_boxed_answer(self.decode(answer[:-1])):
                    answer.pop()
                is_finished = True
        return self.decode(answer) if is_finished else None

    def decode(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def prune(self, paths, target, result):
        s = self.s
        result.verifier_calls += len(paths)
        texts = [self.finished_text(path.guess, force=True) for path in paths]
        if self.network.block_causal and s.prune_at == "block":
            texts = [
                text + UNFINISHED * (self.finished_text(path.guess) is None)
                for text, path in zip(texts, paths, strict=True)
            ]
        scores = self.verify(texts)
        ranking = sorted(range(len(paths)), key=lambda index: -scores[index])
        num_close = sum(score > max(scores) - s.prune_margin for score in scores)
        survivors = [paths[index] for index in ranking[: min(max(s.survivors, num_close), target)]]
        children = []
        for index in range(len(survivors), target):
            child = copy.deepcopy(survivors[index % len(survivors)])
            child.seed = derive(child.seed, child.steps, index)
            pool = sorted(child.sureness, key=lambda position: (child.sureness[position], position))
            pool = pool if s.remask_by == "random" else pool[: s.remask_pool]
            for position in sorted(pool, key=lambda p: derive(child.seed, p - self.start))[: s.remask_count]:
                child.tokens[position] = self.mask
                del child.sureness[position]
            children.append(child)
        return survivors + children

    def verify(self, texts):
        s = self.s
        before, after = s.verifier_prompt.replace("{question}", self.question).split("{answer}")
        rows = [self.chat(before + text + after) for text in texts]
        read = -1
        if s.verifier_readout == "mask":
            rows, read = [[*row, self.mask, self.end_of_turn] for row in rows], -2 - self.network.shift
        verdicts = [
            logits[read].float() for logits in self.batched(rows, lambda length: length - 2 * (read < -1))
        ]
        scores = [torch.sigmoid(logits[self.yes].max() - logits[self.no].max()).item() for logits in verdicts]
        # Equal texts score alike but for rounding, which must not decide between them.
        return [scores[texts.index(text)] for text in texts]


def pick(weights, uniform):
    cumulative = weights.cumsum(1)
    return (cumulative <= uniform[:, None] * cumulative[:, -1:]).sum(1)
