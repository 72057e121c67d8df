"""The module paths and class names of version 0.1, which go on working. Each loads its new home on first use."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# An old module, and where its names are now. The first module that has a name wins.
_HOMES = {
    "clip": ("utils.clip",),
    "images": ("utils.images",),
    "paths": ("utils.files",),
    "pictures": ("utils.pictures",),
    "templates": ("utils.templates",),
    "terminal": ("utils.terminal",),
    "engine.beam": ("search.beam",),
    "engine.cache": ("runner.kv_cache",),
    "engine.contrast": ("core.contrast",),
    "engine.costs": ("search.costs",),
    "engine.drafts": ("search.draft_budget",),
    "engine.host": ("core.host",),
    "engine.loop": ("legacy", "engine.tasks"),
    "engine.memory": ("core.encoder_cache",),
    "engine.method": ("core.method", "core.drafts", "search.script"),
    "engine.model": ("core.model",),
    "engine.noise": ("core.noise",),
    "engine.prefill": ("core.state", "runner.prefill"),
    "engine.prompt": ("core.prompt",),
    "engine.request": ("legacy", "core.state"),
    "engine.rules": ("core.processors",),
    "engine.scores": ("core.scores", "core.state"),
    "engine.step": ("runner.decode",),
    "engine.tree": ("core.tree",),
    "engine.walk": ("search.sampler", "core.drafts"),
    "runtime": ("runner.runtimes",),
    "runtime.linears": ("runner.kernels.linears",),
    "runtime.native": ("runner.kernels.native",),
    "runtime.operators": ("runner.kernels.operators",),
    "runtime.portable": ("runner.portable",),
    "runtime.reroute": ("runner.reroute",),
    "runtime.stack": ("runner.stack", "compat"),
    "runtime.tuned": ("runner.tuned",),
    "speculative.follower": ("speculative.draft_runner", "speculative.dynamic_tree"),
}

_RENAMED = {
    "Cache": "KVCache",
    "Drafting": "Proposer",
    "Drafts": "DraftBudget",
    "Follower": "DraftRunner",
    "Lane": "CacheSlot",
    "Memory": "EncoderCache",
    "Pass": "ForwardContext",
    "Prefix": "EmbeddedPrompt",
    "Row": "RequestState",
    "Rules": "HFProcessors",
    "Shadow": "DraftState",
    "Prefill": "PrefillContext",
    "Step": "DecodeContext",
    "Verdict": "Verification",
    "View": "AttentionMetadata",
    "Walk": "TreeSampler",
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            if submodule := find(self.__name__, name):
                return submodule
            for home in _HOMES[self.__name__.removeprefix("mmdecode.")]:
                names = vars(import_module(f"mmdecode.{home}"))
                if _RENAMED.get(name, name) in names:
                    return names[_RENAMED.get(name, name)]
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def register() -> None:
    for old in _HOMES:
        sys.modules.setdefault(f"mmdecode.{old}", _MovedModule(f"mmdecode.{old}"))


def find(package: str, name: str) -> ModuleType | None:
    """An old module as an attribute of its package, which `import` sets only for modules that it loads itself."""
    module = sys.modules.get(f"{package}.{name}")
    return module if isinstance(module, _MovedModule) else None
