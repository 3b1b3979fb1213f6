"""The benchmarks: where each is published, what its rows hold, and how a row is asked and checked."""

import ast
import re
import warnings
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from vllm_prism.answers.values import read_value
from vllm_prism.demo.toys import TOYS
from vllm_prism.evaluate.problem import Problem
from vllm_prism.inputs.conversations import parsed


def _python(source: str) -> str:
    """Broken code in a row would mark every reply to it wrong."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(source)
    except SyntaxError as error:
        raise ValueError(f"it is not Python: {error.msg}") from None
    return source


def _final_number(solution: str) -> str:
    number = read_value(solution.rpartition("####")[2])
    if not number or number.kind != "number":
        raise ValueError("it must be a number, or end with #### and a number")
    return number.text


def _boxed(answer: str) -> str:
    return f"The answer is \\boxed{{{answer}}}."


def _fenced(code: str) -> str:
    return f"```python\n{code.strip()}\n```"


Text = Annotated[str, Field(pattern=r"\S")]
Code = Annotated[Text, AfterValidator(_python)]

_ASK_FOR_BOX = "\n\nWork through it step by step, then give the final answer in \\boxed{}."
_ASK_FOR_CODE = "Reply with the whole function in one Python code block."


class DatasetRecord(BaseModel):
    """The fields that are needed of a publisher's row."""

    prompt_column: ClassVar[str] = "question"

    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    @abstractmethod
    def problem(self) -> Problem: ...


class _Demo(DatasetRecord):
    question: Text
    answer: Text

    def problem(self) -> Problem:
        return Problem(self.question, self.answer, solution=_boxed(self.answer))


class _Gsm8k(DatasetRecord):
    question: Text
    answer: Text

    @field_validator("answer")
    @classmethod
    def _ends_with_a_number(cls, solution: str) -> str:
        _final_number(solution)
        return solution

    def problem(self) -> Problem:
        number = _final_number(self.answer)
        # The publisher's notes for a calculator look like <<48/2=24>>.
        working = re.sub("<<.*?>>", "", self.answer.rpartition("####")[0])
        return Problem(self.question.strip() + _ASK_FOR_BOX, number, solution=working + _boxed(number))


class _Math500(DatasetRecord):
    prompt_column = "problem"
    statement: Text = Field(alias="problem")
    answer: Text
    solution: Any = None

    def problem(self) -> Problem:
        answer = self.answer.strip()
        return Problem(
            self.statement.strip() + _ASK_FOR_BOX, answer, solution=str(self.solution or _boxed(answer))
        )


class _HumanEval(DatasetRecord):
    prompt_column = "prompt"
    prompt: Code
    entry_point: Code
    test: Code
    canonical_solution: str | None = None

    def problem(self) -> Problem:
        return Problem(
            f"Finish this function.\n\n{_fenced(self.prompt)}\n\n{_ASK_FOR_CODE}",
            opening=self.prompt,
            tests=f"{self.test}\ncheck({self.entry_point})",
            solution=self.canonical_solution and _fenced(self.prompt + self.canonical_solution),
        )


class _Mbpp(DatasetRecord):
    prompt_column = "text"
    text: Text
    code: str | None = None
    test_list: Annotated[list[Code], Field(min_length=1), BeforeValidator(lambda cell: parsed(cell, "it"))]
    test_setup_code: Annotated[str, AfterValidator(_python)] = ""

    def problem(self) -> Problem:
        # The tests are the only place that names the function.
        tests = "\n".join([self.test_setup_code, *self.test_list]).strip()
        prompt = f"{self.text.strip()} It must pass these tests:\n\n{_fenced(tests)}\n\n{_ASK_FOR_CODE}"
        return Problem(prompt, tests=tests, solution=self.code and _fenced(self.code))


@dataclass(frozen=True)
class Task:
    """A benchmark.

    Attributes:
        row: None for the user's own questions, which are sent as they are.
        settings: What every method starts from.
        hub_file: The dataset on the Hugging Face Hub, and its test split's file.
        inherited: What ranks below a method's settings, and above the model's.
    """

    name: str
    row: type[DatasetRecord] | None
    settings: Mapping[str, Any]
    hub_file: tuple[str, str] | None = None
    inherited: Mapping[str, Any] | None = None

    @property
    def kind(self) -> str:
        return self.settings.get("task", "auto")


_MATH = {"task": "math"}
_PAPERS_LENGTH = {"max_tokens": 256}
_CODE = {"task": "code", "max_tokens": 512}
_TEST_SPLIT = "test-00000-of-00001.parquet"

TASKS = {
    task.name: task
    for task in (
        Task("custom", None, {}),
        Task("gsm8k", _Gsm8k, _MATH, ("openai/gsm8k", f"main/{_TEST_SPLIT}"), _PAPERS_LENGTH),
        Task("math500", _Math500, _MATH, ("HuggingFaceH4/MATH-500", "test.jsonl"), _PAPERS_LENGTH),
        Task("humaneval", _HumanEval, _CODE, ("openai/openai_humaneval", f"openai_humaneval/{_TEST_SPLIT}")),
        Task("mbpp", _Mbpp, _CODE, ("google-research-datasets/mbpp", f"full/{_TEST_SPLIT}")),
        *(Task(toy.task, _Demo, _MATH) for toy in TOYS.values()),
    )
}
