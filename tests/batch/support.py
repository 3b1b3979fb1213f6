"""Running the batch command as a user would, and a second Ray node for it."""

import contextlib
import json
import subprocess
import sys
import time

import psutil

from vllm_prism import DEMO_MODEL

PATIENCE_S = 600


def wait_until(condition, patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Run:
    """The command in a child process, which is killed if the test leaves it running."""

    def __init__(self, source, output, *flags, wrapper=()):
        self._results = output.with_name(output.name + ".checkpoint") / "results"
        command = [sys.executable, "-m", "vllm_prism.cli", "batch", DEMO_MODEL, source, output, *flags]
        self.process = psutil.Popen(
            [*map(str, [*wrapper, *command])], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for process in [*self.process.children(recursive=True), self.process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()

    def saved_files(self):
        return sorted(self._results.glob("*.parquet"))

    def wait_until(self, condition):
        """The first true value of `condition()`, which must come before the command ends."""

        def checked():
            assert self.process.poll() is None, self.process.communicate()
            return condition()

        return wait_until(checked)

    def finish(self):
        self.stdout, self.stderr = self.process.communicate(timeout=PATIENCE_S)
        return self.process.returncode


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def engine_processes(parent):
    """The worker processes below `parent`, with their titles."""
    titles = {}
    for process in parent.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if (title := " ".join(process.cmdline())).startswith("ray::Worker"):
                titles[process] = title.strip()
    return titles


@contextlib.contextmanager
def second_node(address):
    """Not `ray.cluster_utils`, whose head node posts a notice to Ray's statistics server."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    params = RayParams(
        gcs_address=address,
        node_ip_address="127.0.0.1",
        num_cpus=1,
        num_gpus=0,
        resources={"TPU": 0},
        object_store_memory=1 << 28,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        include_log_monitor=False,
    )
    node = Node(params, head=False, shutdown_at_exit=False, spawn_reaper=True)
    try:
        yield
    finally:
        node.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)
