"""The public names, signatures and command-line flags, as plain data."""

import inspect

import typer

import mmdecode as mm
from mmdecode.cli import application
from tests.compat.harness import plain

CALLED = ("VLM", "Painter", "Picture")  # users call their methods, perhaps with keywords
SUBCLASSED = ("Guide", "Runtime", "TokenGenerator")  # the engine calls theirs, so only the names matter


def parameters(function):
    described = {}
    for place, item in enumerate(inspect.signature(function).parameters.values()):
        name = {item.VAR_POSITIONAL: "*", item.VAR_KEYWORD: "**"}.get(item.kind, item.name)
        described[name] = {"place": place} if item.kind is item.POSITIONAL_OR_KEYWORD else {}
        if item.default is not item.empty:
            described[name]["default"] = plain(item.default)
    return described


def signature(name):
    """Of `load` or `VLM.ask`, say."""
    owner, _, method = name.partition(".")
    return parameters(getattr(getattr(mm, owner), method) if method else getattr(mm, owner))


def members(name):
    return [member for member in dir(getattr(mm, name)) if not member.startswith("_")]


def flags(command):
    """Each flag by spelling and each argument by place, with whether it takes a value, may recur and is needed."""
    arguments = [item for item in command.params if item.param_type_name == "argument"]
    described = {}
    for item in command.params:
        spellings = [f"argument {arguments.index(item)}"] if item in arguments else [*item.opts, *item.secondary_opts]
        traits = {
            "value": not getattr(item, "is_flag", False),
            "many": item.multiple or item.nargs == -1,
            "required": item.required,
        }
        described |= dict.fromkeys(spellings, traits)
    return described


def commands():
    root = typer.main.get_command(application())
    return {"mmdecode": flags(root), **{name: flags(command) for name, command in root.commands.items()}}


def describe():
    callables = [name for name in mm.__all__ if name not in ("MMDecodeError", "Guide", "Runtime")]
    callables += [f"{name}.{member}" for name in CALLED for member in members(name)]
    return {
        "names": list(mm.__all__),
        **{f"signature {name}": signature(name) for name in callables},
        **{f"members {name}": members(name) for name in SUBCLASSED},
        **{f"command {name}": described for name, described in commands().items()},
    }
