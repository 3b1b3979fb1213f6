"""Starting Ray, and sharing a cluster out among workers."""

import os
import re
import secrets
import site
import subprocess
import tempfile
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

# By their scripts, and by the titles that they take once they have started.
_AGENT = re.compile(
    r"ray/dashboard/agent\.py|ray/_private/runtime_env/agent/|ray::(Dashboard|RuntimeEnv)Agent"
)
_LOCAL_ENVIRONMENT = {
    # Without this, Ray learns the node's address from a socket aimed at a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}


@contextmanager
def local_ray(**init_arguments: Any) -> Iterator[None]:
    """Run a new Ray instance that contacts nothing outside this machine.

    Args:
        init_arguments: For `ray.init`, such as `num_cpus`.
    """
    import ray
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    if ray.is_initialized():
        raise RuntimeError("Ray is already running in this process; call generate without local_ray")
    # Ray would keep its token in the home that it starts with, where workers don't look.
    token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
    # Ray lowers its workers' priority, so that an engine would give way to all else on the machine.
    niceness = os.environ.get("RAY_worker_niceness", "0")  # noqa: SIM112
    with (
        tempfile.TemporaryDirectory(prefix="vllm-prism-ray-") as home,
        _overriding(os.environ, **_LOCAL_ENVIRONMENT, RAY_AUTH_TOKEN=token, RAY_worker_niceness=niceness),
        # This process read that variable when it imported Ray.
        _overriding(vars(ray_constants), ENABLE_RAY_CLUSTER=False),
    ):
        # Even with statistics off, Ray asks cloud metadata servers where it runs unless it finds this file in
        # its home. Workers get the real home back, for their model caches.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        runtime_env = init_arguments.pop("runtime_env", {})
        variables = {"HOME": str(Path.home())} | runtime_env.get("env_vars", {})
        # A TPU, if Ray looks for one and finds it, is described by a metadata server too.
        resources = {"TPU": 0} | init_arguments.pop("resources", {})
        AuthenticationTokenLoader.instance().reset_cache()
        try:
            with _overriding(os.environ, HOME=home, PYTHONUSERBASE=site.getuserbase()):
                ray.init(
                    "local",
                    include_dashboard=False,
                    resources=resources,
                    runtime_env=runtime_env | {"env_vars": variables},
                    **init_arguments,
                )
            with _agents_end_with_this_process():
                yield
        finally:
            ray.shutdown(wait_for_processes=True)
            AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _overriding(mapping: MutableMapping[str, Any], **values: Any) -> Iterator[None]:
    before = {name: mapping[name] for name in values if name in mapping}
    mapping.update(values)
    try:
        yield
    finally:
        for name in values:
            mapping.pop(name, None)
        mapping.update(before)


@contextmanager
def _agents_end_with_this_process() -> Iterator[None]:
    """If the driver is killed, Ray's agents spend a minute on telling its dead control store so."""
    agents = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if _AGENT.search(" ".join(process.cmdline())) and process.name() != "raylet":
                agents.append(str(process.pid))
    # The read ends when this process does. In a session of its own, the shell outlasts a Ctrl-C.
    command = ["sh", "-c", 'read line; kill -KILL "$@"', "sh", *agents]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watcher:
        try:
            yield
        finally:
            watcher.kill()


class Placement(NamedTuple):
    """How many workers run, and what each reserves."""

    workers: int
    num_cpus: int
    num_gpus: int


def place(nodes: list[dict[str, float]], workers: int | None, ranks: int, spare_cpus: int) -> Placement:
    """Give each worker a GPU for each of its `ranks`, or with no GPUs the largest equal share of CPUs.

    Args:
        nodes: Each node's resources. A worker can't span two.
        workers: Unset, as many as the GPUs allow, or one on CPUs.
        spare_cpus: How many to leave for other stages, which would otherwise wait for ever.
    """
    if workers is not None and workers < 1:
        raise ValueError(f"workers must be at least 1, got {workers}")
    gpus = [int(node.get("GPU", 0)) for node in nodes]
    if any(gpus):
        room = sum(count // ranks for count in gpus)
        if (workers or 1) > room:
            raise ValueError(
                f"{workers or 1} worker(s) with {ranks} GPU(s) each don't fit: the nodes have {gpus} GPUs"
            )
        return Placement(workers or room, 0, ranks)
    workers = workers or 1
    cpus = [int(node.get("CPU", 0)) for node in nodes]
    shares = range(1, (sum(cpus) - spare_cpus) // workers + 1)
    return Placement(workers, max((s for s in shares if sum(c // s for c in cpus) >= workers), default=0), 0)
