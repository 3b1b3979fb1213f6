"""Keep the right replies of each search as training data: python examples/rejection_sampling.py OUT.jsonl

Runs on any machine. For a real model, put its name in place of DEMO_MODEL, and bring your own problems.
"""

import json
import sys
from pathlib import Path

from vllm import LLM

from vllm_prism import DEMO_MODEL, PrismParams, report, vote
from vllm_prism.demo import problems


def is_right(question: str, answers: list[str], *, data: str) -> list[bool]:
    return [vote([answer], task="math").answer == data for answer in answers]


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    llm, asked = LLM(DEMO_MODEL, prism_verifier_fn=is_right), problems(50, seed=0)
    chats = [[{"role": "user", "content": problem["question"]}] for problem in asked]
    params = [PrismParams(verifier_data=problem["answer"], details=True) for problem in asked]
    lines = []
    for chat, output in zip(chats, llm.chat(chats, params), strict=True):
        right = {own.text: own for own in report(output).candidates if own.score == 1}
        for text, own in right.items():
            messages = [*chat, {"role": "assistant", "content": text}]
            lines.append(
                json.dumps({"messages": messages, "token_ids": own.token_ids, "logprobs": own.logprobs})
            )
    with Path(sys.argv[1]).open("x") as file:
        file.writelines(line + "\n" for line in lines)
    print(f"{len(lines)} right replies to {len(asked)} problems are in {sys.argv[1]}.")
