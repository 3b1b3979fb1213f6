"""The operator's function. It runs in other processes, where it can't hold the GIL and can be killed."""

import asyncio
import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

from vllm_prism.config.settings import OperatorOptions
from vllm_prism.verifiers.judges.base import Judge, VerifierError
from vllm_prism.verifiers.prompt import TextPrompt

_SERVER = Path(__file__).with_name("function_server.py")
# A quick function needs one process. Another starts only once a call has waited this long.
_PATIENCE_SECONDS = 0.05
# Its module may load a model.
_LOADING_SECONDS = 600
_MAX_REPLY_BYTES = 1 << 26


class _Worker:
    """A process of `function_server`, at the head of a group that holds any that the function starts."""

    async def start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", str(_SERVER), str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._reader, self._writer = await asyncio.open_connection(sock=ours, limit=_MAX_REPLY_BYTES)

    @property
    def is_alive(self) -> bool:
        return not self._reader.at_eof()

    async def ask(self, message: tuple[Any, ...], seconds: float) -> dict[str, Any]:
        """It is killed unless it replies."""
        try:
            self._writer.write(pickle.dumps(message))
            with contextlib.suppress(ConnectionError):
                if reply := await asyncio.wait_for(self._reader.readline(), seconds):
                    return json.loads(reply)
        except BaseException:
            self.kill()
            raise
        raise VerifierError(f"its process ended with exit code {self.kill()}")

    def kill(self) -> int:
        self._writer.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()


class FunctionJudge(Judge):
    def __init__(self, options: OperatorOptions) -> None:
        super().__init__(options)
        self._idle: asyncio.LifoQueue[_Worker] = asyncio.LifoQueue()
        self._opening: asyncio.Task[None] | None = None

    async def _score(self, prompt: TextPrompt, answers: list[str], is_final: bool) -> list[float]:
        call = prompt.question, answers, {"final": is_final, "data": prompt.data}
        async with self._turns:
            worker = await self._idle_worker()
            try:
                reply = await worker.ask(call, self._options.verifier_timeout)
            except TimeoutError:
                raise self._too_slow() from None
            self._idle.put_nowait(worker)
        if "error" in reply:
            raise VerifierError(reply["error"])
        return reply["scores"]

    async def _idle_worker(self) -> _Worker:
        """Processes start one at a time, so that a burst of calls does not make many."""
        while True:
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    worker = await self._idle.get()
            except TimeoutError:
                if self._opening is None or self._opening.done():
                    last, self._opening = self._opening, None
                    if last is not None and (error := last.exception()):
                        raise error from None
                    self._opening = asyncio.create_task(self._open())
                continue
            if worker.is_alive:
                return worker
            worker.kill()

    async def _open(self) -> None:
        function, worker = self._options.verifier_fn, _Worker()
        assert function is not None
        await worker.start()
        try:
            reply = await worker.ask(
                (str(function), function.search_path, function.pickled), _LOADING_SECONDS
            )
        except TimeoutError:
            raise VerifierError(f"{function} did not load within {_LOADING_SECONDS} s") from None
        if "error" in reply:
            worker.kill()
            raise VerifierError(f"{function} did not load: {reply['error']}")
        self._idle.put_nowait(worker)

    async def _close(self) -> None:
        while not self._idle.empty():
            self._idle.get_nowait().kill()
