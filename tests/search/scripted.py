"""A stand-in for the engine: it answers a search's rows from a script, with no model."""

from tests.helpers import load_vocabulary, user
from vllm_prism.config.conventions import Conventions
from vllm_prism.config.inheritance import resolve
from vllm_prism.decoding import seeds
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.decoding.rows import Prediction
from vllm_prism.decoding.stopping import StopParams
from vllm_prism.search.request import SearchRequest
from vllm_prism.search.search import Search
from vllm_prism.verifiers import verifier_for


class Script:
    """The n-th trajectory writes the n-th of `replies`, from the left. The verifier gives each its score.

    A reply's first character tells it from the others, so a forked child goes on as its parent did.
    """

    def __init__(self, replies, scores, confidence=0.9, **settings):
        tokenizer, self.vocabulary = load_vocabulary("llada")
        self.scores, self.confidence, self.rounds = scores, confidence, []
        self.prompt = tokenizer.apply_chat_template(user("Why?"), add_generation_prompt=True)["input_ids"]
        stated = {
            "initial_width": len(replies),
            "max_tokens": 24,
            "block_length": 24,
            "remask_count": 0,
            "with_greedy": False,
        }
        self.settings, notes = resolve(stated | {"seed": 0, "trace": True} | settings, [], Conventions())
        ends = [self.vocabulary.end_ids[0]] * self.settings.max_tokens
        encoded = [self.vocabulary.encode(reply) + ends for reply in replies]
        self.by_seed = {seeds.derive(0, 0, index): tokens for index, tokens in enumerate(encoded)}
        self.by_first_token = {tokens[0]: tokens for tokens in encoded}

        model = ModelInfo(self.vocabulary, Conventions(), max_length=512)
        prompt = verifier_for(self.settings, model).prompt(self.settings, model, "Why?", "")
        request = SearchRequest(
            call_id="",
            settings=self.settings,
            notes=notes,
            question="Why?",
            prefill="",
            verifier_prompt=prompt,
        )
        self.search = Search(model, self.prompt, request, StopParams(), choice=0)

    def run(self):
        """The search's report."""
        rounds, result = self.search.run(), None
        try:
            while True:
                self.rounds.append(work := rounds.send(result))
                result = work() if callable(work) else list(map(self._predict, work))
        except StopIteration as finished:
            return finished.value.report

    def _predict(self, row):
        if not row.seeds:
            text = self.vocabulary.decode(row.tokens)
            (score,) = [score for reply, score in self.scores.items() if f":\n{reply}\n" in text]
            return Prediction(yes_probabilities=[score])
        start = len(self.prompt)
        first = dict(zip(row.positions, row.tokens, strict=True)).get(start)
        replies = [self.by_first_token.get(first) or self.by_seed[seed] for seed in row.seeds]
        sampled = [reply[position - start] for position in row.reads[: row.num_sampled] for reply in replies]
        num_reads = len(row.reads)
        return Prediction(
            top_tokens=[replies[0][position - start] for position in row.reads],
            top_probabilities=[self.confidence] * num_reads,
            entropies=[1 - self.confidence] * num_reads,
            sampled_tokens=sampled,
            sampled_probabilities=[self.confidence] * len(sampled),
            num_seeds=len(replies),
        )
