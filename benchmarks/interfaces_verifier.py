"""A verifier function that costs nothing, in a module that imports nothing."""


def by_length(question: str, answers: list[str], data: str) -> list[float]:
    return [1 / (1 + len(answer) / len(data)) for answer in answers]
