"""Compare expressions by value, in a helper process.

math-verify can hold the GIL or fill memory on one line of model output, so it never runs in the caller.
The helper stays warm and forks a disposable child for each connection; see `symbolic_server`.
"""

import json
import logging
import os
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# Processor time, so that a busy machine makes a vote later but not different.
SECONDS_PER_VOTE = 0.7
SECONDS_PER_QUESTION = 0.3
# Only a helper that is stopped or broken takes this long.
_PATIENCE_SECONDS = 120.0
# The answer, and the processor time that it took.
_REPLY = struct.Struct("?f")

logger = logging.getLogger(__name__)


class Matches(NamedTuple):
    """What comparing some expressions by value found.

    Attributes:
        equal: Each expression that equals one of the numbers, or an earlier expression, and that one.
        miss: Why some could not be compared, if so.
    """

    equal: dict[str, str]
    miss: str | None


def warm_up() -> None:
    """Start the helper, without waiting for it."""
    try:
        _helper.start()
    except OSError as error:
        logger.warning("The maths helper did not start: %s", error)


def match(expressions: Iterable[str], numbers: Iterable[str]) -> Matches:
    """Pool expressions with each other, and with numbers that are known to differ.

    Equality here is not transitive, so an expression is compared only with each group's first member.
    """
    matches: dict[str, str] = {}
    try:
        with _Connection() as connection:
            readable = [expression for expression in expressions if connection.ask(expression)]
            representatives = list(numbers)
            for expression in readable:
                equal = next((other for other in representatives if connection.ask(expression, other)), None)
                if equal is None:
                    representatives.append(expression)
                else:
                    matches[expression] = equal
    except OSError as error:
        logger.warning("The maths helper is not answering, so expressions are compared as text: %s", error)
        return Matches(matches, "the maths helper did not answer")
    return Matches(matches, "they took too long to evaluate" if connection.has_missed else None)


class _Helper:
    """The warm process. It exits when the control socket closes, so it cannot outlive its caller."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._control: socket.socket | None = None
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> socket.socket:
        with self._lock:
            if self._control and self.process and self.process.poll() is None:
                return self._control
            if self._control:
                self._control.close()
            self.process = None
            self._control, theirs = socket.socketpair()
            with theirs:
                # Run as a file, it imports nothing of this package. Its own session spares it Ctrl-C.
                script = Path(__file__).with_name("symbolic_server.py")
                self.process = subprocess.Popen(
                    [sys.executable, "-P", str(script), str(SECONDS_PER_QUESTION), _REPLY.format],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=os.environ
                    | {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                    start_new_session=True,
                )
            return self._control

    def fork(self) -> socket.socket:
        """A socket to a new child, once that is ready."""
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                socket.send_fds(self.start(), [b"."], [theirs.fileno()])
            ours.settimeout(_PATIENCE_SECONDS)
            if not ours.recv(1):
                raise ConnectionError("it exited")
        except OSError:
            ours.close()
            raise
        return ours

    def disown(self) -> None:
        """A forked copy of the caller must not keep the helper alive, nor inherit a held lock."""
        if self._control:
            self._control.close()
        self._lock, self._control, self.process = threading.Lock(), None, None


class _Connection:
    """One vote's questions, within one budget. A question that kills its child costs only that answer."""

    def __init__(self) -> None:
        self._child: socket.socket | None = _helper.fork()
        self._seconds_left = SECONDS_PER_VOTE
        self._too_slow: set[str] = set()
        self.has_missed = False

    def __enter__(self) -> "_Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self._hang_up()

    def ask(self, *expressions: str) -> bool:
        """Whether one expression can be evaluated, or two are equal."""
        if self._seconds_left <= 0 or self._too_slow.intersection(expressions):
            self.has_missed = True
            return False
        self._child = self._child or _helper.fork()
        self._child.sendall(json.dumps(expressions).encode() + b"\n")
        if reply := self._child.recv(_REPLY.size):
            answer, seconds = _REPLY.unpack(reply)
        else:
            answer, seconds, self.has_missed = False, SECONDS_PER_QUESTION, True
            # Of a pair, the longer is the likelier culprit. Asked about again, it would use up the budget.
            self._too_slow.add(max(expressions, key=len))
            self._hang_up()
        self._seconds_left -= seconds
        return answer

    def _hang_up(self) -> None:
        if self._child:
            self._child.close()
        self._child = None


_helper = _Helper()
os.register_at_fork(after_in_child=_helper.disown)
