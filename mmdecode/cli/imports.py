"""Importing torch and transformers sooner, in a process that is the command's own."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from mmdecode import compat


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Keep the garbage collector, now and later, from going through the many lasting objects that the block makes."""
    if "torch" in sys.modules or not gc.isenabled():  # another program has called the command
        yield
        return
    gc.disable()
    try:
        compat.import_transformers_with_one_scan()
        yield
    finally:
        gc.freeze()
        gc.enable()
