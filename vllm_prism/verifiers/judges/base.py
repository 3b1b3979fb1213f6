"""What a judge is. All its calls wait on one thread, so any number of searches can."""

import asyncio
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any

from vllm_prism.config.settings import OperatorOptions
from vllm_prism.verifiers.prompt import TextPrompt

MAX_MESSAGE_CHARACTERS = 1000


class VerifierError(RuntimeError):
    """The operator's verifier gave no scores. The message is for the request's client."""

    def __init__(self, message: str) -> None:
        super().__init__(message[:MAX_MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode())


class Judge(ABC):
    """It starts no thread or process until it is used."""

    def __init__(self, options: OperatorOptions) -> None:
        self._options = options
        self._turns = asyncio.Semaphore(options.verifier_concurrency)

    def submit(self, prompt: TextPrompt, answers: list[str], is_final: bool) -> Future[list[float]]:
        """A score from 0 to 1 for each, or a `VerifierError`. Cancelling the future ends the work."""
        return self._run(self._score(prompt, answers, is_final))

    def start(self) -> None:
        """Get ready, and raise a `VerifierError` if no call could work."""
        self._run(self._open()).result()

    def close(self) -> None:
        if "_loop" in vars(self):
            self._run(self._cancel_and_close()).result()
            loop = vars(self).pop("_loop")
            loop.call_soon_threadsafe(loop.stop)

    @abstractmethod
    async def _score(self, prompt: TextPrompt, answers: list[str], is_final: bool) -> list[float]: ...

    @abstractmethod
    async def _open(self) -> None: ...

    @abstractmethod
    async def _close(self) -> None: ...

    def _too_slow(self) -> VerifierError:
        return VerifierError(
            f"it gave no reply within verifier_timeout ({self._options.verifier_timeout:g} s)"
        )

    async def _cancel_and_close(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._close()

    def _run[Result](self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.SelectorEventLoop()
        threading.Thread(target=loop.run_forever, name="prism-judge", daemon=True).start()
        return loop
