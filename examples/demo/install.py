"""Makes the environment of `make demo`: python examples/demo/install.py FOLDER

It holds mmdecode without extras. If this Python has a suitable torch, that is borrowed and left as it is.
"""

import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]

# Importing torchvision fails beside another build of torch than its own.
HAS_TORCH = "import torch, torchvision; assert torch.__version__ >= '2.8'"
CAN_RUN = "import mmdecode.api, transformers.models.idefics3.modeling_idefics3"

BORROWING = "Installing mmdecode into {folder}, with the torch that {python} already has."
DOWNLOADING = """Installing mmdecode and torch into {folder}. On Linux, pip takes torch's CUDA build, which fills 5 GB.
Without a GPU you can spare most of that: stop, install the CPU builds of torch and torchvision
for {python}, and repeat."""


def succeeds(python, code):
    return subprocess.run([python, "-c", code], capture_output=True).returncode == 0


def own_package_folders():
    return [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]


def install(folder, borrowed):
    """pip counts the packages in the `borrowed` folders as installed, and never changes them."""
    print((BORROWING if borrowed else DOWNLOADING).format(folder=folder, python=sys.executable), flush=True)
    venv.create(folder, symlinks=True, with_pip=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "borrowed.pth").write_text("".join(f"{path}\n" for path in borrowed))
    pip = subprocess.run([folder / "bin/python", "-m", "pip", "install", "--no-compile", "--editable", REPOSITORY])
    if pip.returncode:
        sys.exit(pip.returncode)


def main(folder):
    print("Looking for an installed torch.", flush=True)
    if succeeds(sys.executable, HAS_TORCH):
        install(folder, own_package_folders())
        print("Checking that the packages work together.", flush=True)
        if succeeds(folder / "bin/python", CAN_RUN):
            return
        print("They do not, so nothing will be borrowed.")
    install(folder, [])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
