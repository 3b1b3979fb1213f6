"""The operator's verifier function, in a form that reaches other processes."""

import hashlib
import inspect
import re
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, Self

import cloudpickle

_NAME = re.compile(r"(?P<home>.+\.py|[\w.]+):(?P<function>[\w.]+)")


class VerifierFunction(str):
    """It reads as "module:function", since vLLM logs its engine's options and hashes them as JSON.

    Attributes:
        search_path: The `sys.path` on which to import it, or what it refers to.
        pickled: The function itself, if it was given as a callable.
        digest: Of its source, so that a resumed run can tell that it has changed.
    """

    search_path: list[str]
    pickled: bytes | None
    digest: str

    @classmethod
    def of(cls, function: Any) -> Self:
        """From a callable, "module:function" or "file.py:function". Nothing is imported.

        Raises:
            ValueError: If it is none of those, or can't be found or pickled.
        """
        if isinstance(function, cls):
            return function
        search_path = [str(Path(folder).resolve()) for folder in ("", *sys.path)]
        if callable(function):
            named = function if hasattr(function, "__qualname__") else type(function)
            name, pickled = f"{named.__module__}:{named.__qualname__}", _pickled(function)
            return cls._make(name, search_path, pickled, _source_of(named))
        if not (isinstance(function, str) and (match := _NAME.fullmatch(function))):
            raise ValueError('it must be a callable, "module:function" or "file.py:function"')
        module = match["home"]
        if module.endswith(".py"):
            file = Path(module).resolve()
            if not file.is_file():
                raise ValueError("there is no such file")
            module, search_path = file.stem, [str(file.parent), *search_path]
        return cls._make(f"{module}:{match['function']}", search_path, None, _file_of(module, search_path))

    @classmethod
    def _make(cls, name: str, search_path: list[str], pickled: bytes | None, source: bytes) -> Self:
        function = cls(name)
        function.search_path, function.pickled = search_path, pickled
        function.digest = hashlib.sha256(source).hexdigest()[:16]
        return function


def _pickled(function: Callable[..., Any]) -> bytes:
    # In a process that a script has spawned, the script goes by a name that no other can import.
    cloudpickle.register_pickle_by_value(sys.modules["__main__"])
    try:
        return cloudpickle.dumps(function)
    except Exception as error:
        raise ValueError(f"it runs in another process, and can't be pickled ({error})") from None


def _source_of(function: Any) -> bytes:
    try:
        return inspect.getsource(function).encode()
    except (OSError, TypeError):  # It was typed at a prompt, or is built in.
        return b""


def _file_of(module: str, search_path: list[str]) -> bytes:
    """Empty if only an import hook could find it."""
    for part in module.split("."):
        if not (spec := PathFinder.find_spec(part, search_path)):
            return b""
        search_path = list(spec.submodule_search_locations or ())
    return Path(spec.origin).read_bytes() if spec and spec.origin else b""
