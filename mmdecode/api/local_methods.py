"""Methods in a Python file of the user's, named as in `./mine.py:Mine`. Loading one runs that file."""

import hashlib
import importlib
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from mmdecode.core.method import Method
from mmdecode.errors import MMDecodeError, require, unknown

# The only colon in the path is that of a Windows drive.
NAME = re.compile(r"\s*(?P<path>(?:[A-Za-z]:(?=[/\\]))?[^:]+\.py)\s*(?::(?P<kind>[^:]*)|$)")

_lock = threading.RLock()
_loaded: dict[str, ModuleType] = {}  # by a name that is made from the file's path and text
_neighbours: list[tuple[Path, ModuleType]] = []  # what those files imported from their own folders


def load(name: str) -> type[Method]:
    found = NAME.fullmatch(name)
    require(found, f"Cannot read {name!r}. Name a file and its class, as in ./mine.py:Mine.")
    assert found is not None
    file, wanted = found["path"], (found["kind"] or "").strip()
    require(wanted.isidentifier(), f"Name the class in {file}, as in {file}:Mine or {file}:Mine:alpha=2.")
    with _lock:
        module = _module(file)
    if wanted not in vars(module):
        own = [key for key, value in vars(module).items() if _is_method(value) and value.__module__ == module.__name__]
        raise unknown(f"class of {file}", wanted, own)
    kind = vars(module)[wanted]
    require(_is_method(kind), f"{wanted} in {file} is not a method class. Derive it from mm.Guide or its like.")
    return kind


def modules() -> list[ModuleType]:
    """Those that another process could not import by their names."""
    known = [*_loaded.values(), *(module for _, module in _neighbours)]
    return [module for module in known if sys.modules.get(module.__name__) is module]


def _is_method(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Method)


def _module(file: str) -> ModuleType:
    """The file is run once for each text that it has had. Python's bytecode cache could miss a quick edit."""
    try:
        path = Path(file).expanduser().resolve()
        require(path.is_file(), f"The method file {file} does not exist.")
        source = path.read_bytes()
    except OSError as error:
        raise MMDecodeError(f"Cannot read {file}: {error.strerror}.") from None
    name = f"mmdecode_local_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in _loaded:
        module = sys.modules[name] = ModuleType(name)  # dataclasses look their module up by name
        module.__file__ = str(path)
        try:
            with _importing_from(path.parent):
                exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
            place = f"{file}, line {lines[-1]}" if lines else file
            raise MMDecodeError(f"Cannot load {place}: {type(error).__name__}: {error}") from error
        _loaded[name] = module
    return _loaded[name]


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Lets a file import its neighbours as a script does, and not those of the same name from another file's folder."""
    for home, module in _neighbours:
        if home != folder and sys.modules.get(module.__name__) is module:
            del sys.modules[module.__name__]
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        new = [sys.modules[name] for name in sys.modules.keys() - before]
        _neighbours.extend((folder, module) for module in new if _is_neighbour(module, folder))


def _is_neighbour(module: ModuleType, folder: Path) -> bool:
    """Its name must lead to it, since a virtual environment may lie in the folder too."""
    space = getattr(module, "__dict__", {})
    file, package = space.get("__file__"), str(space.get("__name__")).partition(".")[0]
    if not isinstance(file, str):
        return False
    return Path(file) == folder / f"{package}.py" or Path(file).is_relative_to(folder / package)
