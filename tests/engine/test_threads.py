"""Threads that wait leave their cores to other work."""

import os
import subprocess
import sys

import pytest

# Prints the processor time that the second thread spends while the first sleeps, before and after.
_WAITS = """
import time, torch
from vllm_prism.engine.cpu.threads import wait_without_spinning

def spent_waiting():
    values, spent = torch.ones(1 << 17), 0
    for _ in range(30):
        values.add_(1)
        start = time.process_time() - time.thread_time()
        time.sleep(0.02)
        spent += time.process_time() - time.thread_time() - start
    return spent

torch.set_num_threads(2)
before = spent_waiting()
wait_without_spinning()
time.sleep(0.2)
print(before, spent_waiting())
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="with one core, OpenMP never spins")
@pytest.mark.slow
def test_a_waiting_thread_sleeps():
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    printed = subprocess.check_output([sys.executable, "-c", _WAITS], env=environment, text=True)
    before, after = map(float, printed.split())
    assert after < before / 3
