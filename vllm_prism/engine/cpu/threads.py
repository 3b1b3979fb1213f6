"""Keeps torch's threads from spinning on cores that other work needs."""

import ctypes
import functools
import os
import threading

import torch


@functools.cache
def wait_without_spinning() -> None:
    """Have OpenMP's threads sleep soon at a barrier, unless the user has chosen how they wait.

    By default they spin for milliseconds, which on a busy machine takes the core from the thread that they
    are waiting for. libgomp reads its variables when torch is imported, too early for a plugin. But it spins
    only briefly while it has more threads than there are cores, so this gives it a team that stays idle.
    """
    start_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if start_team is None or os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}:
        return

    def keep_team() -> None:
        do_nothing = ctypes.CDLL(None).getpid
        start_team(do_nothing, None, (os.cpu_count() or 1) + 1, 0)
        # A team lasts as long as the thread that started it.
        threading.Event().wait()

    threading.Thread(target=keep_team, name="prism-idle-team", daemon=True).start()
