"""A toy's tokenizer: any text round-trips, and each of the task's words and numbers is one token."""

from collections.abc import Iterable

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from vllm_prism.decoding.vocabulary import Vocabulary

END_OF_TEXT, END_OF_TURN, MASK = "<|endoftext|>", "<|eot_id|>", "<|mdm_mask|>"
MAX_SEQUENCE_LENGTH = 1024
VERIFIER_PROMPT = "{question}\n{answer}\nIs this right?"

_ROLE_HEADERS = ["<|system|>", "<|user|>", "<|assistant|>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|' ~ message.role ~ '|>' ~ (message.content | trim) ~ '<|eot_id|>' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def build_tokenizer(question: str, reply: str, other_texts: Iterable[str]) -> PreTrainedTokenizerFast:
    """Byte-level BPE, merged until nothing in the task's text is left to merge."""
    corpus = [VERIFIER_PROMPT.format(question=question, answer=reply), "Yes", "No", *other_texts]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(corpus, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    # Added after training, they stay out of the BPE vocabulary, as LLaDA's do.
    backend.add_special_tokens([END_OF_TEXT, END_OF_TURN, MASK, *_ROLE_HEADERS])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=END_OF_TEXT,
        pad_token=END_OF_TEXT,
        mask_token=MASK,
        chat_template=_CHAT_TEMPLATE,
        model_max_length=MAX_SEQUENCE_LENGTH,
    )


def end_ids(tokenizer: PreTrainedTokenizerFast) -> list[int]:
    return [tokenizer.vocab[END_OF_TURN], tokenizer.eos_token_id]


def vocabulary_of(tokenizer: PreTrainedTokenizerFast) -> Vocabulary:
    return Vocabulary(tokenizer, tokenizer.mask_token_id, end_ids(tokenizer))
