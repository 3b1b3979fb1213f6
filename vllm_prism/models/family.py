"""What a model family declares: its config, tensor names and conventions."""

from typing import Any, ClassVar

from transformers import PreTrainedConfig

from vllm_prism.config.conventions import Conventions
from vllm_prism.models.routing import Routing


class FamilyConfig(PreTrainedConfig):
    """A checkpoint's config, read with no remote code. The decoder uses Llama's names for its fields.

    Attributes:
        architecture: The one entry of `architectures` that this family runs.
        end_of_turn: The token that closes a chat turn; no published config lists it.
        also_ends: Any more tokens that end a reply, and that no config lists.
        chat_defaults: The arguments with which the publisher renders the chat template.
        mask_spelling: The mask token, for a checkpoint whose config does not give its id.
        renames: Replacements, in order, from the decoder's tensor names to the checkpoint's.
        required: Options of the publisher's code, each with the values that the decoder implements.
        absent: The publisher's defaults, for keys that a config may leave out.
        local_tokenizer: Stands in for the tokenizer class of the same name that is remote code.
        needs_no_trust: Its remote tokenizer is a slow copy of the built-in one of the same name.
        stores_fused_qkv: Queries, keys and values are one tensor in the checkpoint.
    """

    architecture: ClassVar[str]
    conventions: ClassVar[Conventions]
    end_of_turn: ClassVar[str]
    also_ends: ClassVar[tuple[str, ...]] = ()
    chat_defaults: ClassVar[dict[str, Any]] = {}
    mask_spelling: ClassVar[str] = "<|mask|>"
    renames: ClassVar[dict[str, str]] = {}
    required: ClassVar[dict[str, tuple[Any, ...]]] = {}
    absent: ClassVar[dict[str, Any]] = {}
    local_tokenizer: ClassVar[type | None] = None
    needs_no_trust: ClassVar[bool] = False
    stores_fused_qkv: ClassVar[bool] = False

    rope_parameters: dict[str, Any] | None = None

    def __post_init__(self, **options: Any) -> None:
        options = {"use_qkv_bias": False, "use_bias": False, "use_qk_norm": False} | self.absent | options
        # transformers also builds a config with no arguments, to learn its defaults.
        if self.architectures:
            # A trainer that wraps the model for FSDP saves the wrapper's name.
            self.architectures = [name.removeprefix("FSDP") for name in self.architectures]
            self._refuse_unsupported(options)
            options |= self.standard_fields(options)
        super().__post_init__(**options)

    @classmethod
    def published_name(cls, tensor: str) -> str:
        """What a checkpoint calls the tensor that has this name in Llama."""
        for own, published in cls.renames.items():
            tensor = tensor.replace(own, published)
        return tensor

    def standard_fields(self, options: dict[str, Any]) -> dict[str, Any]:
        """The decoder's fields that the checkpoint spells another way, or implies."""
        return {}

    @property
    def routing(self) -> Routing | None:
        """None for a dense model."""
        return None

    def read_name(self, name: str) -> None:
        """Settle what only the checkpoint's name or path says."""

    def control_ids(self, tokenizer: Any) -> tuple[int, tuple[int, ...]]:
        """The mask token, and the tokens that end a reply, of which the first ends a chat turn."""
        added = tokenizer.get_added_vocab()
        mask_id = getattr(self, "mask_token_id", None)
        if mask_id is None:
            mask_id = added.get(self.mask_spelling, tokenizer.mask_token_id)
        if mask_id is None:
            raise ValueError("Neither the model's config nor its tokenizer names a mask token.")
        stated = getattr(self, "eos_token_id", None)
        ends = [added.get(self.end_of_turn), tokenizer.eos_token_id, *map(added.get, self.also_ends)]
        ends += stated if isinstance(stated, list) else [stated]
        return mask_id, tuple(dict.fromkeys(end for end in ends if end is not None))

    def _refuse_unsupported(self, options: dict[str, Any]) -> None:
        if self.architectures != [self.architecture]:
            raise ValueError(
                f"{', '.join(self.architectures or [])} is not supported: it shares model_type "
                f"{self.model_type!r} with {self.architecture}, but is a different network."
            )
        rope = options.get("rope_scaling") or self.rope_parameters or {}
        options = options | {"rope_scaling": rope.get("rope_type", rope.get("type"))}
        for name, allowed in (self.required | {"rope_scaling": ("default", None)}).items():
            if name in options and options[name] not in allowed:
                raise ValueError(
                    f"This {self.architecture} config has {name}={options[name]!r}, which is not "
                    f"implemented; only {allowed[0]!r} is."
                )
