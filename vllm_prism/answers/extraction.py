"""The task that some candidates answer, and each one's answer."""

from collections import defaultdict
from collections.abc import Sequence

from vllm_prism.answers.answer import Answer
from vllm_prism.answers.choices import choice
from vllm_prism.answers.pattern import AnswerPattern
from vllm_prism.answers.question import Question
from vllm_prism.answers.reply import Reply
from vllm_prism.answers.values import read_value

TASKS = ("math", "choice", "json", "code", "text")
_OF_VALUES = ("choice", "math", "text")


class Reader:
    """Reads the candidates for one question, each text once.

    Args:
        task: One of `TASKS`, or "auto".
        pattern: The user's `answer_pattern`.
        is_verbatim: Each reply is one of a list of choices, and so its own answer.
    """

    def __init__(
        self, task: str, question: str, pattern: str | None = None, is_verbatim: bool = False
    ) -> None:
        if task not in ("auto", *TASKS):
            raise ValueError(f"task must be one of auto, {', '.join(TASKS)}, not {task!r}")
        self._task = task
        self._is_verbatim = is_verbatim
        self._question = Question(question)
        self.pattern = None if pattern is None else AnswerPattern(pattern)
        self._replies: dict[tuple[str, bool | None], Reply] = {}

    def reply(self, text: str, is_cut_off: bool | None) -> Reply:
        if (text, is_cut_off) not in self._replies:
            self._replies[text, is_cut_off] = Reply(text, self._question, is_cut_off, self.pattern)
        return self._replies[text, is_cut_off]

    def read(self, replies: Sequence[Reply]) -> tuple[str, list[Answer | None]]:
        """The task, which is "prose" if most have no short answer, and the answers."""
        if self._is_verbatim:
            return "text", [reply.verbatim for reply in replies]
        # Beside a stated answer, a text that stops in mid-sentence is taken to be cut off.
        is_stated = any(reply.stated for reply in replies)
        voters = [reply for reply in replies if not (is_stated and reply.trails_off)]
        task = self._task
        if task in ("auto", "text"):
            look = _commonest_look(voters, self._question)
            if look == "prose" and self._question.options and any(reply.look == "choice" for reply in voters):
                look = "choice"
            task = look if task == "auto" else "text" if look in _OF_VALUES else "prose"

        answers = {reply: reply.answer(task) for reply in set(voters)}
        if task == "prose" and any(answers.values()):
            # A refusal may be the right reply, which is for the verifier to say.
            answers |= {reply: reply.whole for reply in answers if reply.is_stub and not reply.is_cut_off}
        if task == "choice":
            answers = self._by_letter(answers)
        return task, [answers.get(reply) for reply in replies]

    def _by_letter(self, answers: dict[Reply, Answer | None]) -> dict[Reply, Answer | None]:
        """An option's words count for its letter. Where a letter was asked for, any other answer is none."""
        chosen = [answer for answer in answers.values() if answer and answer.kind == "choice"]
        options = self._question.options.items() or {(answer.text, answer.label) for answer in chosen}
        letters: dict[object, set[str]] = {}
        for letter, words in options:
            if option := read_value(words):
                letters.setdefault((option.kind, option.value), set()).add(letter)

        def lettered(answer: Answer | None) -> Answer | None:
            if not answer or answer.kind == "choice":
                return answer
            found = letters.get((answer.kind, answer.value), ())
            if len(found) == 1:
                return choice(*found)
            return None if self._question.options or self._task == "choice" else answer

        return {reply: lettered(answer) for reply, answer in answers.items()}


def extract_answer(
    text: str, task: str, question: str = "", is_cut_off: bool | None = None, pattern: str | None = None
) -> Answer | None:
    """The answer of one text on its own."""
    reader = Reader(task, question, pattern)
    return reader.read([reader.reply(text, is_cut_off)])[1][0]


def read_reference(text: str, question: str) -> tuple[str, Answer | None]:
    """The task that a right answer, or a worked solution, belongs to; and its answer."""
    reader = Reader("auto", question)
    task, (answer,) = reader.read([reader.reply(text, is_cut_off=False)])
    return task, answer


def _commonest_look(replies: Sequence[Reply], question: Question) -> str:
    looks: dict[str | None, float] = defaultdict(float)
    for reply in replies:
        looks[reply.look] += 0.5 if reply.is_cut_off else 1
    if looks["json"] and "JSON" in question.text:
        looks["json"] += 1
    num_values = sum(looks[look] for look in _OF_VALUES)
    commonest_value = max(_OF_VALUES, key=looks.__getitem__)
    counts = {
        "json": looks["json"],
        "code": looks["code"],
        "prose": looks["prose"],
        commonest_value: num_values,
    }
    # In a tie with prose, it takes more than a short reply or a closing number to make a task.
    if any(reply.stated for reply in replies):
        counts[commonest_value] += 0.25
    task = max(counts, key=counts.__getitem__)
    return task if counts[task] else "prose"
