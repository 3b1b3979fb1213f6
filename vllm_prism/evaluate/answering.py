"""Put problems to the engine, and hand over each answer as soon as it is done."""

import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from vllm_prism.decoding import seeds
from vllm_prism.evaluate.methods import Method
from vllm_prism.evaluate.problem import Problem
from vllm_prism.inputs.request import RowRequest

if TYPE_CHECKING:
    from vllm import LLM

# The rest of a step's trace is its every token, which would make the saved answers many times larger.
_KEPT_OF_STEP = ("step", "stage", "width", "entropy", "scores")
_KEPT_OF_SCORE = ("id", "text", "score", "kept")


def answer_all(llm: "LLM", method: Method, problems: Mapping[int, Problem]) -> Iterator[dict[str, Any]]:
    """A record for each problem, in the order that they finish. Their `seconds` add up to the run's."""
    from vllm import RequestOutput

    from vllm_prism import report

    engine = llm.llm_engine
    pending: dict[str, int] = {}
    clock = time.perf_counter()
    try:
        for index, problem in problems.items():
            pending[_enqueue(llm, method, index, problem)] = index
        while pending:
            for output in engine.step():
                if not (isinstance(output, RequestOutput) and output.finished):
                    continue
                if (choice := output.outputs[0]).finish_reason == "error":
                    number = pending[output.request_id] + 1
                    raise ValueError(f"{method.name} failed on problem {number}. {choice.stop_reason}")
                found = report(output).to_dict()
                found["trace"] = [{key: step[key] for key in _KEPT_OF_STEP} for step in found["trace"] or ()]
                for step in found["trace"]:
                    step["scores"] = [{key: own[key] for key in _KEPT_OF_SCORE} for own in step["scores"]]
                started, clock = clock, time.perf_counter()
                yield {
                    "problem": pending.pop(output.request_id),
                    "text": output.outputs[0].text,
                    "seconds": clock - started,
                    "model_type": llm.model_config.hf_config.model_type,
                    "report": found,
                }
    finally:
        if pending:
            engine.abort_request(list(pending))


def _enqueue(llm: "LLM", method: Method, index: int, problem: Problem) -> str:
    from vllm_prism import PrismParams

    # With one seed for all, every problem would get the same luck, and the intervals assume otherwise.
    seed = seeds.derive(method.settings.get("seed", 0), index) % 2**53
    params = PrismParams(**{"trace": True} | method.settings | {"seed": seed})
    try:
        return RowRequest(problem.conversation, problem.settings, problem.template_options).enqueue(
            llm, params
        )
    except ValueError as error:
        raise ValueError(f"method {method.name}, problem {index + 1}: {error}") from error
