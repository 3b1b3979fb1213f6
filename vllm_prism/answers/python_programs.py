"""The Python program in a reply: its definitions and what they need, without drafts and examples."""

import ast
import re
import sys
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from vllm_prism.answers.answer import Answer

_MAX_LENGTH = 50_000
# The start of a line that does not go on with the statement before it.
_TOP_LEVEL = re.compile(r"^(?![\s)\]}#]|(?:else|elif|except|finally)\b)", re.MULTILINE)
DEFINITION = re.compile(
    r"^(?:(?:async )?def \w++ ?\(|class \w++(?:\(|:\s)|from [\w.]++ import |import [\w.]++(?: as \w++)?\r?$)",
    re.MULTILINE,
)

warnings.filterwarnings("ignore", module="<candidate>")

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class _Statement(NamedTuple):
    """A top-level statement.

    Attributes:
        shape: Its syntax tree, flattened, without docstrings and annotations.
        reads: The names that it reads; for a definition, less those that it binds inside.
        binds: The names that it assigns.
    """

    node: ast.stmt
    source: str
    shape: tuple[object, ...]
    reads: set[str]
    binds: set[str]


def python_answer(sources: Sequence[str], among_prose: bool = False) -> Answer | None:
    """One program from a reply's blocks of code; None if it is not Python.

    Args:
        among_prose: Skip the lines that are not code.
    """
    if sum(map(len, sources)) > _MAX_LENGTH:
        return None
    statements: list[_Statement] = []
    is_broken, is_whole = False, True
    for source in sources:
        parsed, defines = _parse(source), DEFINITION.search(source)
        if parsed is None and (among_prose or defines):
            parsed, is_whole = _parse_in_chunks(source), False
        if defines:
            # A later block may correct a broken one.
            is_broken = parsed is None
        statements += parsed or []
    program = _program(statements)
    if is_broken or not program:
        return None
    # Tests may lean on an import that the program does not.
    is_kept = {id(statement) for statement in program}
    kept = [
        statement
        for statement in statements
        if id(statement) in is_kept or _is_standard_import(statement.node)
    ]
    text = sources[0]
    if not is_whole or len(sources) > 1 or len(kept) < len(statements):
        kept.sort(key=lambda statement: not _is_import(statement.node))
        text = "\n\n".join(dict.fromkeys(statement.source for statement in kept))
    shapes = dict.fromkeys(statement.shape for statement in program if _is_import(statement.node))
    value = (*shapes, *(statement.shape for statement in program if not _is_import(statement.node)))
    return Answer(text.strip("\r\n").rstrip(), "code", value)


def is_only_expressions(answer: Answer) -> bool:
    """Much that is not Python parses as an expression: `rm -rf`, `COUNT(pets)` and a lone word."""
    assert isinstance(answer.value, tuple)
    return all(shape[0] is ast.Expr for shape in answer.value)


def _program(statements: list[_Statement]) -> list[_Statement]:
    """A later definition corrects an earlier, unless it is a stub. With no definitions, all is kept."""
    definitions: dict[str, _Statement] = {}
    for statement in statements:
        name = _defined_name(statement.node)
        if name and not (name in definitions and _is_stub(statement.node)):
            definitions[name] = statement
    if not definitions:
        return statements
    needed = set().union(*(statement.reads for statement in definitions.values())) - definitions.keys()
    modules = {name for statement in statements if _is_import(statement.node) for name in statement.binds}
    is_kept = {id(statement) for statement in definitions.values()}
    for statement in reversed(statements):
        is_example = _defined_name(statement.node) or statement.reads & {"print", "input", "__name__"}
        # Such as `sys.setrecursionlimit(...)`, or filling a table that a function reads.
        uses_needed = statement.reads & needed or statement.reads & modules
        sets_up = uses_needed and definitions.keys().isdisjoint(statement.reads)
        if not is_example and (statement.binds & needed or "*" in statement.binds or sets_up):
            is_kept.add(id(statement))
            needed.update(name for name in statement.reads if name not in definitions)
    return [statement for statement in statements if id(statement) in is_kept]


def _defined_name(node: ast.stmt) -> str | None:
    match node:
        case ast.FunctionDef(name=name, args=ast.arguments(args=[])) if name.startswith("test"):
            return None
        case ast.ClassDef(bases=[ast.Attribute(attr="TestCase")]):
            return None
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Lambda()):
            return name
    return None


def _is_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _is_standard_import(node: ast.stmt) -> bool:
    match node:
        case ast.Import(names=[ast.alias(name=module)]) | ast.ImportFrom(module=str(module)):
            return module.partition(".")[0] in sys.stdlib_module_names
    return False


def _is_stub(node: ast.stmt) -> bool:
    return isinstance(node, _Definition) and all(
        isinstance(line, ast.Pass | ast.Raise) or _is_remark(line) for line in node.body
    )


def _is_remark(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _parse_in_chunks(source: str) -> list[_Statement] | None:
    """The top-level statements that parse on their own; None if a definition does not."""
    statements: list[_Statement] = []
    decorators = ""
    for chunk in _TOP_LEVEL.split(source):
        if chunk.startswith("@"):
            decorators += chunk
            continue
        parsed, decorators = _parse(decorators + chunk), ""
        if parsed is None and DEFINITION.match(chunk):
            return None
        statements += parsed or []
    return statements


def _parse(source: str) -> list[_Statement] | None:
    try:
        tree = ast.parse(source, "<candidate>")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    lines = re.split(r"\r\n|\r|\n", source)
    return [_statement(node, lines) for node in tree.body]


def _statement(node: ast.stmt, lines: list[str]) -> _Statement:
    shape, reads, binds = _flatten(node)
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    source = "\n".join(lines[first - 1 : node.end_lineno])
    return _Statement(node, source, tuple(shape), reads - binds if _defined_name(node) else reads, binds)


def _flatten(root: ast.stmt) -> tuple[list[object], set[str], set[str]]:
    """What `ast.dump` would tell, and in the same pass the names that are read and bound."""
    shape: list[object] = []
    reads: set[str] = set()
    binds: set[str] = set()
    shared: set[str] = set()
    pending: list[object] = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name):
            shape.append(node.id)
            (reads if isinstance(node.ctx, ast.Load) else binds).add(node.id)
        elif isinstance(node, ast.Constant):
            shape.append((type(node.value), node.value))
        elif isinstance(node, ast.arg):
            shape.append(node.arg)
            binds.add(node.arg)
            reads.update(_names(node))
        elif isinstance(node, ast.AST):
            shape.append(type(node))
            pending += [getattr(node, field, None) for field in node._fields if field != "returns"]
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.returns:
                reads.update(_names(node.returns))
            if isinstance(node, ast.alias):
                binds.add(node.asname or node.name.partition(".")[0])
            elif isinstance(node, ast.Global):
                shared.update(node.names)
        elif isinstance(node, list):
            members = node[1:] if node and _is_remark(node[0]) else node
            shape.append(len(members))
            pending += members
        else:
            shape.append(node)
    return shape, reads | shared, binds - shared


def _names(annotation: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(annotation) if isinstance(node, ast.Name)]
