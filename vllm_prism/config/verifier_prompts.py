"""The default `verifier_prompt` of each task."""


def _template(opening: str, question_label: str, answer_label: str, query: str) -> str:
    return (
        f"{opening}\n\n{question_label}:\n{{question}}\n\n{answer_label}:\n{{answer}}\n\n"
        f"{query} Answer only Yes or No."
    )


# Without this, a fair verifier says No to every beginning.
UNFINISHED = " [...]\n(It goes on. Judge only whether it is right so far.)"

DEFAULT_PROMPTS = {
    "auto": _template(
        "Check this reply.", "Question", "Reply", "Does the reply answer the question correctly?"
    ),
    "math": _template("Check this solution.", "Problem", "Solution", "Is its final answer correct?"),
    "choice": _template("Check this reply.", "Question", "Reply", "Does the reply pick the correct option?"),
    "json": _template(
        "Check this JSON.",
        "Request",
        "Reply",
        "Is the JSON in the form asked for, and is every value correct?",
    ),
    "code": _template(
        "Review this code.", "Task", "Code", "Would the code run and do all that the task asks?"
    ),
    "text": _template(
        "Check this reply.", "Request", "Reply", "Is the reply accurate, and does it do what was asked?"
    ),
}
