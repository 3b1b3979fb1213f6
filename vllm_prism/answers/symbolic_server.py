"""The helper process behind `symbolic`. Run as a script; never import it.

Standard input is a socket on which the caller sends one connected socket per vote. A forked child greets
on that with a byte, then answers each line, a JSON list of one expression ("can you evaluate it?") or two
("are they equal?"), with yes or no and the processor time spent. The arguments are the limit on that time
and the reply's `struct` format. The kernel enforces the limits, since it needs no GIL.
"""

import contextlib
import dataclasses
import functools
import gc
import json
import logging
import os
import re
import resource
import signal
import socket
import struct
import sys
import time
import zlib
from typing import Any, NoReturn

import math_verify
import sympy
from sympy.parsing import sympy_parser

_MEMORY_BYTES = 1 << 30
_MAX_MAGNITUDE = 10_000
# math-verify takes any difference below its precision for zero, however small the values themselves.
_DIGITS = 400

_LITERAL = re.compile(r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")
_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+")
_READING = math_verify.LatexExtractionConfig(boxed_match_priority=0)
# Left to itself it drops units, and any letter that could be one.
_WITH_UNITS = dataclasses.replace(_READING.normalization_config, units=False)
_LATEX_ONLY = [dataclasses.replace(_READING, normalization_config=_WITH_UNITS)]

# The parser learns its tables, and SymPy imports its modules, on first use. A child would forget both.
_REHEARSAL = [
    (r"\frac{3\sqrt{3}}{4}", r"\frac{9}{4 \sqrt3}"),
    (r"x^3 + 3x^{2} - 6x + 1", r"(x+1)(x^2 - 2) - 2.5"),
    (r"(a+5)(b-2)", r"ab - 2a + 5b - 10"),
    (r"(3, \frac{\pi}{2})", r"(3, -\pi/2, 1)"),
    (r"(-\infty, 2) \cup [3, 4]", r"(3, \infty]"),
    (r"x = 5", r"-5"),
    (r"y = -2x + \frac{1}{3}", r"5x - 7y + 11z + 4 = 0"),
    (r"-1 \le x < 2", r"x \in [-1, 2)"),
    (r"1, -2, 3", r"\{1 \pm \sqrt{19}, 2\}"),
    (r"6 - 5i", r"2^{10} \cdot 3! \times 10^{-2}"),
    (r"\sin^2 x + \cos(x)^2", r"1"),
    (r"\log_2 8 + \ln(e) + |x|", r"\sqrt[3]{2} + \binom{5}{2} + 1\frac{1}{2}"),
    (r"\begin{pmatrix} -1/3 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1 & 0 \\ \frac{1}{2} & -1 \end{pmatrix}"),
    (r"204_5", r"4210_{5} \text{ cm}"),
    (r"\frac{x+1}{x^2-1} - \frac{\sqrt{2} + 1}{2}", r"-\frac{1 + \sqrt{5}}{2} + 2\pi"),
]


def _read_literal(text: str, *_: Any, **__: Any) -> sympy.Expr:
    """Stands in for SymPy's string parser. Decimals come out exact, so nothing is rounded into equality."""
    if text.isidentifier():  # SymPy names its own units this way.
        return sympy.Symbol(text)
    if not _LITERAL.fullmatch(text):
        _refuse()
    return sympy.Rational(text)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("text is never evaluated as Python")


@functools.cache
def _read(latex: str) -> tuple[Any, Any]:
    """The parsed expression, and its value at a fixed point if it has one. Raises if it is out of reach."""
    (parsed,) = math_verify.parse(rf"\boxed{{{latex}}}", _LATEX_ONLY, "no_fallback", "first_match", None)
    for node in sympy.postorder_traversal(parsed):
        if isinstance(node, sympy.Pow | sympy.factorial | sympy.binomial):
            size = node.args[-1]
            if size.is_number and abs(size.evalf()) > _MAX_MAGNITUDE:
                raise OverflowError(latex)
    if not isinstance(parsed, sympy.Expr) or parsed.is_Matrix:
        return parsed, None
    point = {
        symbol: sympy.Float(1 + zlib.crc32(str(symbol).encode()) / 2**32, 40)
        for symbol in parsed.free_symbols
    }
    value = parsed.doit().xreplace(point).evalf(30)
    return parsed, value if all(part.is_Number and part.is_finite for part in value.as_real_imag()) else None


def _equal(first: str, second: str) -> bool:
    # math-verify reads X and x as one symbol.
    ours, theirs = (set(re.findall("[A-Za-z]", _COMMAND.sub("", latex))) for latex in (first, second))
    if any(letter.swapcase() in ours | theirs for letter in ours ^ theirs):
        return False
    (one, one_value), (other, other_value) = _read(first), _read(second)
    # Most pairs differ, which takes far longer to find out by simplifying.
    if None not in (one_value, other_value) and abs(one_value - other_value) > 1e-20 * (1 + abs(one_value)):
        return False
    return all(
        math_verify.verify(*pair, numeric_precision=_DIGITS, timeout_seconds=None)
        for pair in ((one, other), (other, one))
    )


def _answer(expressions: list[str]) -> bool:
    try:
        return _equal(*expressions) if len(expressions) == 2 else bool(_read(*expressions))
    except Exception:
        return False


def _serve(connection: socket.socket) -> None:
    seconds_per_question, reply_format = sys.argv[1:]
    connection.sendall(b".")
    for line in connection.makefile("rb"):
        signal.setitimer(signal.ITIMER_PROF, float(seconds_per_question))
        start = time.process_time()
        answer = _answer(json.loads(line))
        connection.sendall(struct.pack(reply_format, answer, time.process_time() - start))


def main() -> None:
    logging.disable()
    # sympify() hands any string to parse_expr, which ends in eval(); the LaTeX reader does so with numbers.
    sympy_parser.parse_expr = _read_literal
    sympy_parser.eval_expr = _refuse
    with contextlib.suppress(ValueError):  # A stricter limit is in force already.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    for pair in _REHEARSAL:
        _answer(list(pair))
    gc.freeze()

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    control = socket.socket(fileno=0)
    control.setblocking(True)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    connection.setblocking(True)
                    _serve(connection)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
