PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMPAT := .compat
OVERLAY := $(COMPAT)/transformers-5.17
INSTALL := -m pip install --quiet --no-compile

# Compiling only the modules that get imported is minutes quicker than having pip compile them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test lint compat compat-oldest compat-middle compat-transformers gpu

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) --editable ".[dev,clip,heic,video,ray,serve,lmms-eval]"
	touch $@

# One single-threaded worker per core: the test models are too small to use more.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing, since a machine with a GPU may have no network.
gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu

# The demo

DEMO := $(if $(wildcard $(VENV)/.ready),$(VENV),.demo)

demo: $(DEMO)/.ready
	TRANSFORMERS_VERBOSITY=error $(DEMO)/bin/python examples/demo/caption.py

.demo/.ready: pyproject.toml
	$(PYTHON) examples/demo/install.py .demo
	touch $@

# Older releases

PARITY := -m pytest -q tests/versions
DEPENDENCIES := tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]
FLOORS = $(shell $(PYTHON) -c 'import tomllib; print(*(d.split(",")[0].replace(">=", "==") for d in $(DEPENDENCIES)))')

# transformers 5.0 needs typer-slim, whose files would overwrite those of another release of typer.
PINS_oldest = $(FLOORS) $(patsubst typer==%,typer-slim==%,$(filter typer==%,$(FLOORS)))
PINS_middle = "torch==2.11.*" "torchvision==0.26.*" "transformers==5.17.*"

compat: compat-oldest compat-middle

compat-oldest compat-middle: compat-%: $(COMPAT)/%/.ready
	OMP_NUM_THREADS=1 $(COMPAT)/$*/bin/python $(PARITY)

$(COMPAT)/%/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) --editable . $(PINS_$*) pytest hypothesis num2words
	touch $@

OVERLAID := PYTHONPATH="$(CURDIR)/$(OVERLAY)" $(BIN)/python

# For CI: transformers 5.17 laid over the main environment, which spares a second torch.
# pytest's plugins stay off, since the hidden huggingface_hub names one that the older one lacks.
compat-transformers: $(OVERLAY)/.ready
	$(OVERLAID) -c 'from transformers import __version__ as found; assert found.startswith("5.17."), found'
	OMP_NUM_THREADS=1 $(OVERLAID) $(PARITY) --disable-plugin-autoload

$(OVERLAY)/.ready: $(VENV)/.ready
	rm -rf $(@D)
	$(BIN)/python $(INSTALL) --no-deps --target $(@D) "transformers==5.17.*" "huggingface_hub==1.*"
	touch $@
