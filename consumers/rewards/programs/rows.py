"""Reads the code from a response and the tests from a row. Tests that cannot fail, or cannot pass, are refused."""

import ast
import re
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

import msgspec

from rollbook.schemas.errors import InputError

MODULE = "solution"
_FENCE = re.compile(r"( *)(`{3,}|~{3,})([^`]*)")
_LATE_FENCE = re.compile(r"()(```)(python)\s*$")  # after words on the same line
_PYTHON = ("python", "python3", "py")
_FORMS = 'Python, a list of its lines, a list of {"input", "output"}, or {"inputs", "outputs"}'


class Case(msgspec.Struct):
    input: str
    output: str
    testtype: Literal["stdin"] = "stdin"  # LiveCodeBench's other kind holds arguments


class Script(NamedTuple):
    source: str
    classes: list[str]  # which the source defines and leaves to a test runner, as it does the next
    functions: list[str]
    prelude: str  # a prompt that is the beginning of the program


class _Columns(msgspec.Struct):
    inputs: list[str | list[str]]
    outputs: list[str | list[str]]
    fn_name: None = None  # with one, APPS's inputs are arguments and not text


class Row(msgspec.Struct):
    files: dict[str, str | None] | None = None  # a table pads an object with nulls
    entry_point: str | None = None
    test_imports: list[str] | None = None  # MBPP's, as is the next
    test_setup_code: str | None = None


def row_of(metadata: Any) -> Row:
    """The row's own columns, or else those of an object in its column `metadata`."""
    columns = metadata if isinstance(metadata, dict) else {}
    inner = columns["metadata"] if isinstance(columns.get("metadata"), dict) else {}
    try:
        return msgspec.convert(inner | columns, Row)
    except msgspec.ValidationError as error:
        raise InputError(f"cannot read its row: {error}") from None


def code_of(response: str, row: Row) -> str:
    """An agent's answer is in its files, and what it says of them need not be code."""
    if (written := (row.files or {}).get(f"{MODULE}.py")) is not None:
        return written
    answer = response.rpartition("</think>")[2]
    blocks = _blocks(answer)
    in_python = [code for language, code in blocks if language in _PYTHON]
    if in_python or row.files:
        return in_python[-1] if in_python else ""
    return blocks[-1][1] if blocks else answer


def _blocks(text: str) -> list[tuple[str, str]]:
    """Each fenced block's language and code. The last may lack its end."""
    blocks: list[tuple[str, list[str]]] = []
    fence = indent = ""
    for line in text.split("\n"):
        found = _FENCE.fullmatch(line)
        if fence and found and found[2].startswith(fence) and not found[3].strip() and len(found[1]) < len(indent) + 4:
            fence = ""
        elif fence:
            blocks[-1][1].append(line.removeprefix(indent))
        elif found := found or _LATE_FENCE.search(line):
            indent, fence = found[1], found[2]
            blocks.append((found[3].strip().lower(), []))
    return [(language, "\n".join(lines)) for language, lines in blocks]


def tests_of(label: Any, prompt: Any, row: Row) -> Script | list[Case]:
    try:
        if isinstance(label, str) and label.lstrip().startswith(("[", "{")):
            label = msgspec.json.decode(label)
        found: Any = msgspec.convert(label, str | list[str | Case] | _Columns)
        if isinstance(found, _Columns):
            found = [
                Case(_text(given), _text(wanted)) for given, wanted in zip(found.inputs, found.outputs, strict=True)
            ]
    except ValueError as error:
        raise InputError(f"needs a label that is {_FORMS}: {error}") from None
    if isinstance(found, str) or all(isinstance(it, str) for it in found):
        return _script(_text(found), prompt, row)
    if any(isinstance(it, str) for it in found):
        raise InputError(f"needs a label that is {_FORMS}, not a mixture")
    return list(found)


def _text(lines: str | list[str]) -> str:
    return lines if isinstance(lines, str) else "\n".join(lines)


def _script(tests: str, prompt: Any, row: Row) -> Script:
    source = _text([*(row.test_imports or ()), row.test_setup_code or "", tests]).lstrip("\n")
    tree = _parsed(source)
    nodes = list(ast.walk(tree))
    used = {it.id for it in nodes if isinstance(it, ast.Name)}
    unused = [it for it in tree.body if isinstance(it, ast.FunctionDef | ast.AsyncFunctionDef) and it.name not in used]
    functions = [it for it in unused if it.name.startswith("test")]
    classes = [it.name for it in nodes if isinstance(it, ast.ClassDef)]
    if needy := [it.name for it in functions if len(it.args.args) > len(it.args.defaults)]:
        raise InputError(f"cannot run {needy[0]}, which has parameters; pytest's fixtures are not supported")
    if any(it.name == "check" for it in unused):
        if not row.entry_point:
            raise InputError("needs the column entry_point, the name of the function to give to the label's check")
        _parsed(source := f"{source}\ncheck({row.entry_point})")
    idle = [it for it in unused if it not in functions and it.name != "check"]
    runnable = [it for it in tree.body if it not in idle]
    if not any(_can_fail(node) for statement in runnable for node in ast.walk(statement)):
        raise InputError("needs a label that checks something, and this one runs no assert")
    if row.files is None and (missing := _missing_module(tree)):
        raise InputError(f"has tests that import {missing}, which is not installed")
    return Script(source, classes, [it.name for it in functions], _prelude(prompt, row.entry_point))


def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"has tests that are not Python: {error}") from None


def _can_fail(node: ast.AST) -> bool:
    called = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
    return isinstance(node, ast.Assert | ast.Raise) or called.startswith(("assert", "fail", "raises"))


def _missing_module(tree: ast.Module) -> str | None:
    names = [alias.name for it in tree.body if isinstance(it, ast.Import) for alias in it.names]
    names += [it.module for it in tree.body if isinstance(it, ast.ImportFrom) and it.module]
    packages = (name.partition(".")[0] for name in names)
    return next((name for name in packages if name not in (MODULE, "__main__") and not find_spec(name)), None)


def _prelude(prompt: Any, entry_point: str | None) -> str:
    """HumanEval's prompt holds the imports, helpers and signature that an answer may leave out."""
    if not isinstance(prompt, str) or f"def {entry_point}(" not in prompt:
        return ""
    try:
        _parsed(prompt)
    except InputError:
        return ""
    return prompt
