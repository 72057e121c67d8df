"""Writes docs/api.md from the public names' signatures, docstrings and comments.

python -m tests.support.reference_page
"""

import ast
import inspect
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType

import mmdecode as mm
from mmdecode.api import registry
from mmdecode.core import tree

PAGE = Path(__file__).parents[2] / "docs/api.md"
COMMAND = "python -m tests.support.reference_page"
INTRODUCTION = f"""# API reference

Every name in `mmdecode.__all__`, except the built-in methods, which have [their own page](methods.md). Use them as
`mm.Name`, after `import mmdecode as mm`. `{COMMAND}` writes this page from the code."""

CONSTANTS = {"TRUNK": tree}  # a plain value does not know its module
PARTS = {"Engine": ("memory", "runner", "intake", "executor", "scheduler")}  # not for callers
Definition = ast.ClassDef | ast.FunctionDef


@cache
def source(module: ModuleType) -> tuple[ast.Module, list[str]]:
    text = inspect.getsource(module)
    return ast.parse(text), text.splitlines()


def definition(value) -> tuple[Definition, list[str]]:
    """The last of that name, which follows any overloads, and the lines of its file."""
    module, lines = source(inspect.getmodule(value))
    return [node for node in module.body if isinstance(node, Definition) and node.name == value.__name__][-1], lines


def undocumented() -> list[str]:
    """Public classes and functions without a docstring of their own."""
    names = (name for name in mm.__all__ if name not in CONSTANTS)
    return [name for name in names if not ast.get_docstring(definition(getattr(mm, name))[0])]


def decorators(node: Definition) -> set[str]:
    return {ast.unparse(item).partition("(")[0] for item in node.decorator_list}


def signature(node: ast.FunctionDef, name: str, returns: bool = True) -> str:
    arguments = re.sub(r"^(self|cls)\b(, /)?(, )?", "", ast.unparse(node.args))
    arguments = re.sub(r"(: [^=]+)=", r"\1 = ", arguments)
    return f"{name}({arguments})" + (f" -> {ast.unparse(node.returns)}" if returns and node.returns else "")


def comment(node: ast.stmt, lines: list[str]) -> str:
    """The one after a statement, or else those directly above it."""
    trailing = lines[node.end_lineno - 1].encode()[node.end_col_offset :].decode().strip()
    if text := re.sub(r"#\s*(noqa|type:).*", "", trailing).lstrip("# ").strip():
        return text
    start = node.lineno - 1
    while lines[start - 1].strip().startswith("#"):
        start -= 1
    return " ".join(line.strip("# ") for line in lines[start : node.lineno - 1])


def target(node: ast.stmt) -> str:
    """What a statement assigns to, if it is a single thing."""
    if isinstance(node, ast.AnnAssign):
        return ast.unparse(node.target)
    return ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else ""


def attributes(constructor: ast.FunctionDef, lines: list[str]) -> Iterator[tuple[str, str, str]]:
    for node in constructor.body:
        if match := re.fullmatch(r"self\.(\w+)", target(node)):
            name, text = match[1], comment(node, lines)
            if isinstance(node, ast.AnnAssign):
                yield name, f"`{name}: {ast.unparse(node.annotation)}`", text
            else:
                yield name, f"`{name}`", text


def own_members(kind: type) -> Iterator[tuple[str, str, str]]:
    """Each one's name, declaration and description."""
    body, lines = definition(kind)
    for node in body.body:
        if target(node):
            if not isinstance(node.value, ast.Call) or "init=False" not in ast.unparse(node.value):
                declaration = re.sub(r"field\(default_factory=([\w.]+).*\)", r"\1()", ast.unparse(node))
            else:
                declaration = ast.unparse(node).partition(" = ")[0]
            yield target(node), f"`{declaration.partition(' = field(')[0]}`", comment(node, lines)
        elif isinstance(node, ast.FunctionDef) and node.name == "__init__":
            yield from attributes(node, lines)
        elif isinstance(node, ast.FunctionDef) and f"{node.name}.setter" not in decorators(node):
            is_property = decorators(node) & {"property", "cached_property"}
            declaration = f"{node.name}: {ast.unparse(node.returns)}" if is_property else signature(node, node.name)
            abstract = " (abstract)" if "abstractmethod" in decorators(node) else ""
            yield node.name, f"`{declaration}`{abstract}", ast.get_docstring(node) or ""


def lineage(kind: type) -> tuple[list[type], list[type]]:
    """The classes whose members are listed with this one, and its public bases, which have their own sections."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("mmdecode.")]
    public = [base for base in ours[1:] if base.__name__ in mm.__all__ and getattr(mm, base.__name__) is base]
    return [base for base in ours if not any(issubclass(other, base) for other in public)], public


def members(kind: type) -> list[str]:
    """An override without a description has that of the member that it overrides."""
    rows: dict[str, tuple[str, str]] = {}
    for owner in lineage(kind)[0]:
        for name, declaration, text in own_members(owner):
            if not name.startswith("_") and name not in PARTS.get(kind.__name__, ()):
                first, described = rows.get(name, (declaration, text))
                rows[name] = (first, described or text)
    return [row(*cells) for cells in rows.values()]


def row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"


def section(name: str) -> Iterator[str]:
    yield f"## {name}"
    if name in CONSTANTS:
        module, lines = source(CONSTANTS[name])
        (node,) = (node for node in module.body if target(node) == name)
        yield f"`{ast.unparse(node)}`: {comment(node, lines)}."
        return
    value = getattr(mm, name)
    node, _ = definition(value)
    if isinstance(node, ast.FunctionDef):
        yield f"`{signature(node, name)}`"
        yield ast.get_docstring(node) or ""
        return
    for item in node.body:
        if isinstance(item, ast.FunctionDef) and item.name == "__init__":
            yield f"`{signature(item, name, returns=False)}`"
    yield ast.get_docstring(node) or ""
    if "dataclass" in decorators(node):
        yield "A dataclass."
    if public := lineage(value)[1]:
        yield f"It also has the members of {link(public[0].__name__)}."
    if rows := members(value):
        yield "\n".join(["| Member | |", "|---|---|", *rows])


def link(name: str) -> str:
    return f"[`{name}`](#{name.lower()})"


def page() -> str:
    methods = set(registry.builtin().values())
    names = sorted((name for name in mm.__all__ if getattr(mm, name) not in methods), key=str.lower)
    functions = [name for name in names if inspect.isfunction(getattr(mm, name))]
    others = [name for name in names if name not in functions]
    contents = [
        f"**Functions:** {', '.join(map(link, functions))}",
        f"**Classes and constants:** {', '.join(map(link, others))}",
    ]
    sections = (part for name in (*functions, *others) for part in section(name))
    return "\n\n".join([INTRODUCTION, *contents, *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
