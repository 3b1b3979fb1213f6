"""Calls the operator's function for its parent. It is run as a script, and imports nothing of the package.

The parent sends pickles: first the function, and then each call. The replies are lines of JSON.
"""

import asyncio
import inspect
import json
import os
import pickle
import pkgutil
import reprlib
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any


class _BadScores(Exception):
    pass


def main() -> None:
    threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    channel = connection.makefile("rwb")

    def reply(work: Callable[..., Any]) -> None:
        arguments = pickle.load(channel)
        try:
            outcome = {"scores": work(*arguments)}
        except _BadScores as error:
            outcome = {"error": str(error)}
        except BaseException as error:
            traceback.print_exc()
            outcome = {"error": f"{type(error).__name__}: {error}"[:10_000]}
        sys.stdout.flush()
        channel.write(json.dumps(outcome).encode() + b"\n")
        channel.flush()

    function = _Function()
    reply(function.load)
    while channel.peek(1):
        reply(function.call)


class _Function:
    def load(self, name: str, search_path: list[str], pickled: bytes | None) -> None:
        sys.path[:0] = search_path
        self._score = pickle.loads(pickled) if pickled else pkgutil.resolve_name(name)
        signature = inspect.signature(self._score)
        parameters = signature.parameters
        takes_any = any(own.kind is own.VAR_KEYWORD for own in parameters.values())
        self._context = [name for name in ("final", "data") if takes_any or name in parameters]
        signature.bind("question", ["answer"], **dict.fromkeys(self._context))
        self._runner = asyncio.Runner()

    def call(self, question: str, answers: list[str], context: dict[str, Any]) -> list[float]:
        returned = self._score(question, answers[:], **{name: context[name] for name in self._context})
        if inspect.iscoroutine(returned):
            returned = self._runner.run(returned)
        scores = _numbers(returned)
        if scores is None or len(scores) != len(answers) or not all(0 <= score <= 1 for score in scores):
            raise _BadScores(
                f"it must return a number from 0 to 1 for each of {len(answers)} answers, "
                f"and returned {reprlib.repr(returned if scores is None else scores)}"
            )
        return scores


def _numbers(returned: Any) -> list[float] | None:
    if isinstance(returned, str | bytes | Mapping | set) or not hasattr(returned, "__iter__"):
        return None
    values = list(returned)
    return [float(value) for value in values] if all(hasattr(own, "__float__") for own in values) else None


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
