import inspect
import json
import textwrap
from dataclasses import MISSING, Field
from typing import Annotated, Any

from typer import Argument

from mmdecode.cli import flags
from mmdecode.cli.imports import heavy_imports
from mmdecode.utils.terminal import printable


def describe(name: str) -> dict[str, Any]:
    from mmdecode.api import registry
    from mmdecode.core.guard import Guard
    from mmdecode.core.method import Drafter, Dropper, Guide, Intervention, overrides
    from mmdecode.core.notation import settings
    from mmdecode.image_ar.masked import Filler, Sampler
    from mmdecode.image_ar.relay import Relay

    kind = registry.lookup(name)
    bases = (Dropper, Intervention, Guide, Guard, Drafter, Filler, Sampler, Relay)
    slots = [slot.__name__.lower() for slot in bases if issubclass(kind, slot)]
    slots += [hook for hook in ("search", "prepare") if overrides(kind, hook)]
    return {
        "name": name.lower(),
        "slots": slots,
        "runs_on": list(kind.runs_on),
        "approximate": getattr(kind, "approximate", False),
        "settings": {item.name: _default(item) for item in settings(kind)},
        "description": inspect.getdoc(kind) or "",
    }


def _default(setting: Field[Any]) -> str:
    from mmdecode.core.notation import show

    if setting.default_factory is not MISSING:
        return show(setting.default_factory())
    return "(required)" if setting.default is MISSING else show(setting.default)


def command(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Show this method in full.")] = None,
    as_json: flags.Json = False,
) -> None:
    """List each method, its settings and what it runs on."""
    with heavy_imports():
        from mmdecode.adapters import families
        from mmdecode.adapters.generators.families import PRETRAINED
        from mmdecode.api import registry

    methods = [describe(each) for each in ([name] if name else registry.names())]
    if as_json:
        print(json.dumps(methods, indent=2))
        return
    for method in methods:
        text = method["description"] if name else method["description"].split("\n\n")[0]
        settings = ", ".join(f"{key}={value}" for key, value in method["settings"].items())
        slots = ", ".join(method["slots"] + ["approximate"] * method["approximate"])
        print(f"{method['name']}  ({slots}; {' and '.join(method['runs_on'])} generation)")
        print(textwrap.indent(printable(f"{text}\nSettings: {settings or 'none'}\n"), "    "))
    if not name:
        print(f"Text methods run on: {', '.join(sorted(families()))}.")
        print("Guides, drafters and beam search also run on other decoder-only vision-language models.")
        print(f"Image methods run on: {', '.join(sorted(PRETRAINED))}, LlamaGen. Continuous-token ones run on MAR.")
        print("VAR and NAR draw many tokens a pass by themselves. They take cfg, and VAR takes varcode.")
