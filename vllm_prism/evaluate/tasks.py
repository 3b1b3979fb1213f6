"""The benchmarks: where each is published, what its rows hold, and how a row is asked and checked."""

import ast
import warnings
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator

from vllm_prism.answers.values import read_value
from vllm_prism.demo.toys import TOYS


def _python(source: str) -> str:
    """Broken code in a row would mark every reply to it wrong."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(source)
    except SyntaxError as error:
        raise ValueError(f"it is not Python: {error.msg}") from None
    return source


Text = Annotated[str, Field(pattern=r"\S")]
Code = Annotated[Text, AfterValidator(_python)]

_ASK_FOR_BOX = "\n\nWork through it step by step, then give the final answer in \\boxed{}."
_ASK_FOR_CODE = "Reply with the whole function in one Python code block."


@dataclass(frozen=True)
class Problem:
    """One user message, and what makes a reply to it right.

    Attributes:
        answer: The right answer to a maths problem.
        opening: Code that comes before the reply's, which may continue it.
        tests: Code that raises unless the reply's code is right.
    """

    prompt: str
    answer: str | None = None
    opening: str = ""
    tests: str = ""


class DatasetRecord(BaseModel):
    """The fields that are needed of a publisher's row."""

    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    @abstractmethod
    def problem(self) -> Problem: ...


class _Demo(DatasetRecord):
    question: Text
    answer: Text

    def problem(self) -> Problem:
        return Problem(self.question, self.answer)


class _Gsm8k(DatasetRecord):
    question: Text
    answer: Text

    @field_validator("answer")
    @classmethod
    def _final_number(cls, solution: str) -> str:
        number = read_value(solution.rpartition("####")[2])
        if not number or number.kind != "number":
            raise ValueError("it must be a number, or end with #### and a number")
        return number.text

    def problem(self) -> Problem:
        return Problem(self.question.strip() + _ASK_FOR_BOX, self.answer)


class _Math500(DatasetRecord):
    statement: Text = Field(alias="problem")
    answer: Text

    def problem(self) -> Problem:
        return Problem(self.statement.strip() + _ASK_FOR_BOX, self.answer.strip())


class _HumanEval(DatasetRecord):
    prompt: Code
    entry_point: Code
    test: Code

    def problem(self) -> Problem:
        return Problem(
            f"Finish this function.\n\n```python\n{self.prompt.strip()}\n```\n\n{_ASK_FOR_CODE}",
            opening=self.prompt,
            tests=f"{self.test}\ncheck({self.entry_point})",
        )


class _Mbpp(DatasetRecord):
    text: Text
    test_list: Annotated[list[Code], Field(min_length=1)]
    test_setup_code: Annotated[str, AfterValidator(_python)] = ""

    def problem(self) -> Problem:
        # The tests are the only place that names the function.
        tests = "\n".join([self.test_setup_code, *self.test_list]).strip()
        prompt = (
            f"{self.text.strip()} It must pass these tests:\n\n```python\n{tests}\n```\n\n{_ASK_FOR_CODE}"
        )
        return Problem(prompt, tests=tests)


@dataclass(frozen=True)
class Task:
    """A benchmark.

    Attributes:
        settings: What every method starts from.
        hub_file: The dataset on the Hugging Face Hub, and its test split's file.
        inherited: What ranks below a method's settings, and above the model's.
    """

    name: str
    row: type[DatasetRecord]
    settings: Mapping[str, Any]
    hub_file: tuple[str, str] | None = None
    inherited: Mapping[str, Any] | None = None

    @property
    def kind(self) -> str:
        return self.settings["task"]


_MATH = {"task": "math"}
_PAPERS_LENGTH = {"max_tokens": 256}
_CODE = {"task": "code", "max_tokens": 512}
_TEST_SPLIT = "test-00000-of-00001.parquet"

TASKS = {
    task.name: task
    for task in (
        Task("gsm8k", _Gsm8k, _MATH, ("openai/gsm8k", f"main/{_TEST_SPLIT}"), _PAPERS_LENGTH),
        Task("math500", _Math500, _MATH, ("HuggingFaceH4/MATH-500", "test.jsonl"), _PAPERS_LENGTH),
        Task("humaneval", _HumanEval, _CODE, ("openai/openai_humaneval", f"openai_humaneval/{_TEST_SPLIT}")),
        Task("mbpp", _Mbpp, _CODE, ("google-research-datasets/mbpp", f"full/{_TEST_SPLIT}")),
        *(Task(toy.task, _Demo, _MATH) for toy in TOYS.values()),
    )
}
