"""The report on its way from the engine to a choice."""

from typing import Any, Self

from vllm.outputs import RequestOutput

from vllm_prism.search.report import SearchReport


class FinishReasonWithReport(str):
    """A finish reason that reads as usual, and carries its choice's report.

    It is the one per-choice value that every route passes on untouched, also when it merges the pieces
    of a stream.
    """

    report: dict[str, Any]

    @classmethod
    def of(cls, reason: str, report: dict[str, Any]) -> Self:
        carrier = cls(reason)
        carrier.report = report
        return carrier


def report(output: RequestOutput, index: int = 0) -> SearchReport:
    """The report of the search behind choice `index` of a finished request.

    Raises:
        IndexError: If the request has no such choice.
        ValueError: If the choice failed, is unfinished, or came from another kind of model.
    """
    if not isinstance(output, RequestOutput):
        raise TypeError(f"report takes one RequestOutput, such as outputs[0], not a {type(output).__name__}")
    choice = next((choice for choice in output.outputs if choice.index == index), None)
    if choice is None:
        raise IndexError(f"the output has no choice {index}")
    if not isinstance(choice.finish_reason, FinishReasonWithReport):
        has_failed = choice.finish_reason == "error"
        cause = choice.stop_reason if has_failed else f"finish_reason is {choice.finish_reason}"
        raise ValueError(f"choice {index} has no search report: {cause}")
    return SearchReport.from_dict(choice.finish_reason.report)
