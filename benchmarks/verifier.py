"""What the operator's function costs: its own searches when it is quick, and the others when it is slow."""

import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.measure import engine_here, in_new_process
from vllm_prism import DEMO_MODEL
from vllm_prism.demo import problems

NUM_PROBLEMS, NUM_SLOW, NUM_ROUNDS = 150, 2, 5


def sleepy(question: str, answers: list[str], data: str | None) -> list[float]:
    time.sleep(float(data or 0))
    return [1] * len(answers)


def run(scratch: Path) -> None:
    from vllm_prism import PrismParams

    llm = engine_here(DEMO_MODEL, prism_verifier_fn=sleepy)
    engine, chats = (
        llm.llm_engine,
        [[{"role": "user", "content": own["question"]}] for own in problems(NUM_PROBLEMS, 6)],
    )

    def seconds(num_slow: int, **settings: Any) -> float:
        """Until the quick searches end. A slow one that ends before them is replaced."""
        slow = set()
        llm.enqueue_chat(chats, PrismParams(seed=0, **settings), use_tqdm=False)
        start, num_left = time.perf_counter(), len(chats)
        while num_left:
            while len(slow) < num_slow:
                (name,) = llm.enqueue_chat(chats[0], PrismParams(verifier_data="1"), use_tqdm=False)
                slow.add(name.partition("-")[0])
            finished = {output.request_id for output in engine.step() if output.finished}
            num_left, slow = num_left - len(finished - slow), slow - finished
        elapsed = time.perf_counter() - start
        llm.wait_for_completion(use_tqdm=False)
        return elapsed

    seconds(NUM_SLOW)
    for name, settings in (("verifier=self", {"verifier": "self"}), ("the quick function", {})):
        alone, beside = zip(
            *((seconds(0, **settings), seconds(NUM_SLOW, **settings)) for _ in range(NUM_ROUNDS)), strict=True
        )
        print(f"{name}: {median(alone):.2f} s alone, {median(beside):.2f} s beside {NUM_SLOW} slow ones")


if __name__ == "__main__":
    in_new_process(run)
