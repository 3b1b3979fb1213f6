"""Run generated code in a subprocess with limits. They contain accidents; this is not a sandbox."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from vllm_prism.evaluate import execution_child

_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Limits:
    """`seconds` counts the time that a program computes or sleeps, not its wait for a processor."""

    seconds: float = 10.0
    megabytes: int = 2048


def runs_to_end(sources: Sequence[str], limits: Limits) -> bool:
    """Whether the sources, run in order in one namespace, all finish within the limits without raising."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        job = Path(directory, "job.json")
        job.write_text(json.dumps({"sources": sources, **vars(limits)}), encoding="ascii")
        process = subprocess.Popen(
            [sys.executable, "-P", execution_child.__file__, job],
            cwd=directory,
            env=_ENVIRONMENT | {"HOME": directory, "TMPDIR": directory},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            return _exit_status(process, limits.seconds) == execution_child.FINISHED
        finally:
            # The whole group, for any processes that the program started.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _exit_status(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    """None if the process has used up its time first."""
    watched, asleep = psutil.Process(process.pid), 0.0
    while (times := watched.cpu_times()).user + times.system + asleep < seconds:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(_POLL_SECONDS)
        if watched.status() not in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
            asleep += _POLL_SECONDS
    return None
