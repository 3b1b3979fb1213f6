"""A search for code, steered by its unit tests: python examples/code_search.py MODEL

THIS RUNS CODE THAT A MODEL WROTE, with your rights and no sandbox. Run it in a container.
With no GPU, MODEL can be the folder that examples/smollm2.py writes.
"""

import re
import subprocess
import sys

from vllm import LLM

from vllm_prism import PrismParams, report

TASK = "Write a Python function `is_palindrome(text)` that ignores case. Reply with the code only."
TESTS = """assert is_palindrome("level")
assert is_palindrome("Noon")
assert not is_palindrome("prism")"""


def passes(code: str, test: str) -> bool:
    try:
        command = [sys.executable, "-I", "-c", f"{code}\n{test}"]
        return not subprocess.run(command, input="", capture_output=True, timeout=2).returncode
    except (subprocess.TimeoutExpired, ValueError):
        return False


def share_of_tests_passed(question: str, answers: list[str], *, final: bool, data: str) -> list[float]:
    if not final:
        # Half-written code fails every test, so a prune is given no reason to drop any.
        return [0.5] * len(answers)
    tests = data.splitlines()
    fenced = (re.search(r"```\w*\n(.*?)```", answer, re.DOTALL) or [None, answer] for answer in answers)
    return [sum(passes(match[1], test) for test in tests) / len(tests) for match in fenced]


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    llm = LLM(sys.argv[1], prism_verifier_fn=share_of_tests_passed)
    # The search stops at the first candidate that passes every test.
    until_one_passes = {"quorum": 1, "quorum_score": 1, "vote": "best"}
    params = PrismParams(task="code", verifier_data=TESTS, max_tokens=128, seed=0, **until_one_passes)
    (output,) = llm.chat([{"role": "user", "content": TASK}], params)
    found = report(output)
    print(output.outputs[0].text)
    print(f"It passes {found.candidates[found.winner].score:.0%} of the tests.")
