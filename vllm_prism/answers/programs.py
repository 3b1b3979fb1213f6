"""The code in a reply, compared in its own language."""

import re
import textwrap
from collections.abc import Sequence

from vllm_prism.answers.answer import Answer
from vllm_prism.answers.fences import Block, split_fences
from vllm_prism.answers.python_programs import DEFINITION, is_only_expressions, python_answer

_FAMILIES = {
    "python": "python py python3 py3",
    "sql": "sql mysql sqlite postgresql postgres psql tsql plsql",
    "shell": "bash sh shell zsh powershell cmd",
    "braces": "c cpp c++ cs c# csharp java js javascript jsx ts typescript tsx go rust kotlin swift php",
    "output": "text txt plaintext output console markdown md latex math",
}
_FAMILY = {tag: family for family, tags in _FAMILIES.items() for tag in tags.split()}

# A string or comment that is never closed runs to the end, so that nothing is scanned twice.
_STRING = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|`[^`]*+`?"""
_BLOCK_COMMENT = r"/\*(?:[^*]|\*(?!/))*+(?:\*/)?"
# Comments match outside the group, and so come out empty.
_TOKENS = {
    "sql": re.compile(rf"--[^\n]*+|{_BLOCK_COMMENT}|({_STRING}|\w++|[^\s;])"),
    "braces": re.compile(rf"//[^\n]*+|{_BLOCK_COMMENT}|(\\.|{_STRING}|\w++|\+\+|--|[^\s])"),
    "shell": re.compile(rf"#[^\n]*+|\\\n|^\$ |((?:{_STRING}|[^\s'\"`])++|\n(?![\n#]))", re.MULTILINE),
}

_SQL = re.compile(
    r"^[ \t]{0,8}(?:SELECT\b|select [^\n]{0,200}?\bfrom\b|(?i:insert into|delete from|create table"
    r"|alter table|update \w++ set|with \w++ as ?\())",
    re.MULTILINE,
)
_SQL_ENDS = re.compile(r";[ \t]*+$|\n[ \t]*+\n(?![A-Z]{2})", re.MULTILINE)
_BRACES = re.compile(
    r"^(?:function|const|let|var|fn|func|public|static|int|void|#include)\b.*[{;>]\r?$", re.M
)
_EXAMPLE = re.compile(r"^console\.log\(.*\)[^(\n]*+$", re.MULTILINE)
_DEFINES = re.compile(r"\b(?:function|class|fn|func|fun|def|return|select|delete|update)\b|=>", re.IGNORECASE)
_QUOTED = re.compile(r"\b(?:original|buggy|before|old|incorrect)\b[^.\n]*+\s*+\Z", re.IGNORECASE)
_CORRECTION = re.compile(r"\b(?:fix|correct|instead|wrong|fails|actually|better|updated|revised)", re.I)


def looks_like_code(outside: str, blocks: Sequence[Block]) -> bool:
    if any(block.code.strip() and _FAMILY.get(block.language) != "output" for block in blocks):
        return True
    return _family_of(_unindented(outside)) != ""


def open_code(question: str) -> str:
    """The code that a prompt ends in, which a reply may continue; empty if it ends in none."""
    _, blocks = split_fences(question)
    if blocks:
        return "" if blocks[-1].is_closed else blocks[-1].code or "\n"
    return question if DEFINITION.search(question) else ""


def code_answer(text: str, opening: str) -> Answer | None:
    """Code that is broken, or that can't be told from prose, has the kind "broken code"."""
    outside, blocks = split_fences(text)
    if blocks and not blocks[0].language and _family_of(blocks[0].lead_in) and not _family_of(blocks[0].code):
        # The prompt opened this fence.
        outside, blocks = blocks[0].lead_in, []
    start = blocks[0].lead_in if blocks else outside
    stands_alone = any(DEFINITION.search(block.code) for block in blocks)
    if opening and start.strip() and not stands_alone and (whole := _continued(opening, start)):
        return whole
    blocks = [block for block in blocks if block.code.strip()]
    if blocks and (answer := _fenced(blocks)):
        return answer
    return _unfenced(_unindented(outside))


def _continued(opening: str, body: str) -> Answer | None:
    """The opening and its continuation together, if the reply is one."""
    is_indented = re.match(r"(?: *+\r?\n)*+(?:  |\t)", body) is not None
    if not is_indented and (opening.endswith("\n") or DEFINITION.match(body.lstrip())):
        return None
    bare = python_answer([opening], among_prose=True)
    for source in (opening + body, f"{opening}\n{body}")[: 1 + is_indented]:
        answer = python_answer([source], among_prose=True)
        if answer and not (bare and bare.value == answer.value):
            return answer
    return _broken(body) if is_indented else None


def _fenced(blocks: list[Block]) -> Answer | None:
    families = [_FAMILY.get(block.language, block.language) or _family_of(block.code) for block in blocks]
    # Beside other code, a shell command installs it, and a block of no language is its output.
    for ignored in ({"output", "json", "shell", ""}, {"output", ""}, {"output"}, set()):
        if found := [pair for pair in zip(families, blocks, strict=True) if pair[0] not in ignored]:
            break
    family = max(found, key=lambda pair: len(pair[1].code))[0]
    own = [block for other, block in found if other == family]
    own = [block for block in own if not _is_quoted(block)] or own
    if not any(DEFINITION.search(block.code) for block in own) or family != "python":
        corrected = max(
            index for index, block in enumerate(own) if not index or _CORRECTION.search(block.lead_in)
        )
        own = [block for block in own[corrected:] if _DEFINES.search(block.code)] or own[corrected:]
    # A second query shows the first one's effect.
    sources = [textwrap.dedent(block.code) for block in (own[:1] if family == "sql" else own)]
    if family == "python":
        return python_answer(sources) or _broken(sources[-1])
    if not family and (answer := python_answer(sources)) and not is_only_expressions(answer):
        return answer
    return _by_tokens("\n".join(sources), family)


def _is_quoted(block: Block) -> bool:
    """Whether it is shown only for comparison."""
    lead_in = block.lead_in[-100:]
    return bool(_QUOTED.search(lead_in)) and not re.search(r"\b(?:fixed|corrected|new)\b", lead_in, re.I)


def _unindented(text: str) -> str:
    """Markdown's other kind of block, set off by four spaces, at the margin."""
    is_indented = re.search(r"\n\n {4}(?:def|import|from|class) ", text) and not DEFINITION.search(text)
    return re.sub(r"(?m)^ {4}", "", text) if is_indented else text


def _unfenced(text: str) -> Answer | None:
    if "<answer>" in text and not _family_of(text.partition("<answer>")[0]):
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    family = _family_of(text)
    if family == "sql" and (query := _SQL.search(text)):
        return _by_tokens(_SQL_ENDS.split(text[query.start() :])[0], family)
    if family == "braces" and (code := _BRACES.search(text)):
        return _by_tokens(text[code.start() : text.rfind("}") + 1 or None], family)
    answer = python_answer([textwrap.dedent(text)], among_prose=family == "python")
    return answer if answer and not is_only_expressions(answer) else _broken(text)


def _family_of(code: str) -> str:
    for family, pattern in (("python", DEFINITION), ("sql", _SQL), ("braces", _BRACES)):
        if pattern.search(code):
            return family
    return ""


def _by_tokens(code: str, family: str) -> Answer | None:
    if family == "braces" and _DEFINES.search(definitions := _EXAMPLE.sub("", code)):
        code = definitions
    code = code.strip("\r\n").rstrip()
    if family not in _TOKENS:
        # Where the language is unknown, its layout may matter.
        tokens = [line.rstrip() for line in code.splitlines()]
    else:
        tokens = _TOKENS[family].findall(code)
    if family == "sql":
        tokens = [token if token[:1] in "'\"" else token.lower() for token in tokens]
    value = " ".join(filter(None, tokens)).strip()
    return Answer(code, "code", value) if value else None


def _broken(code: str) -> Answer | None:
    words = " ".join(code.split())
    return Answer(code.strip("\r\n").rstrip(), "broken code", words) if words else None
