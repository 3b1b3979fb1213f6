"""`PrismParams`: vLLM's sampling parameters with the search's settings beside them."""

from typing import TYPE_CHECKING, Any

import msgspec
from vllm import SamplingParams

from vllm_prism.config.inheritance import check_conflicts
from vllm_prism.config.settings import Settings, checked_level


class _PrismParams(SamplingParams, kw_only=True):
    # Settings that rank below the stated ones and above the engine's: those of a run that is being resumed.
    inherited: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        # vLLM's own checks can't take a temperature of None; they run when the request is made.
        check_conflicts(self.stated())

    def __repr__(self) -> str:
        changed = (
            f"{field.name}={getattr(self, field.name)!r}"
            for field in msgspec.structs.fields(self)
            if field.default is not msgspec.NODEFAULT and getattr(self, field.name) is not field.default
        )
        return f"PrismParams({', '.join(changed)})"

    def stated(self) -> dict[str, Any]:
        """The settings that were given a value, checked. A misspelt assignment counts as unknown."""
        values = {name: getattr(self, name) for name in Settings.model_fields}
        return checked_level(values | vars(self))


if TYPE_CHECKING:

    class PrismParams(_PrismParams):
        def __init__(self, **settings: Any) -> None: ...

else:
    PrismParams = msgspec.defstruct(
        "PrismParams",
        [(name, Any, "prism" if name == "sampler" else None) for name in Settings.model_fields],
        bases=(_PrismParams,),
        module=__name__,
        kw_only=True,
        namespace={
            "__doc__": "Asks for a PRISM search. It takes every setting in docs/settings.md, and "
            "`SamplingParams`' own. A setting left as None is inherited."
        },
    )
