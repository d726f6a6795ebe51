ifeq ($(OS),Windows_NT)
PYTHON ?= python
SCRIPTS := Scripts
else
PYTHON ?= python3
SCRIPTS := bin
endif
BIN := .venv/$(SCRIPTS)
UV := .uv/$(SCRIPTS)/uv
INSTALL := $(UV) pip install --quiet --python .venv --constraints constraints.txt
PYTEST := $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: install demo test test-full quick lint bench gpu

install: .venv/installed

demo: .venv/installed
	$(BIN)/hybridc sweep sweeps/demo.yaml

test: .venv/installed-test
	$(PYTEST) -m 'not full'

# Adds the tests marked `full`: further seeds, architectures and sizes of paths that `test` already covers.
test-full: .venv/installed-test
	$(PYTEST)

# Omits the tests that start Ray, the command, Triton's interpreter or Chromium, or that train for long.
quick: .venv/installed-test
	$(PYTEST) -m 'not slow and not full'

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# make bench DATA=directory [ONLY="fixed learned"]
bench: .venv/installed-test
	$(BIN)/python -m benchmarks $(DATA) $(ONLY)

# make gpu DATA=directory, on a machine with a CUDA card. It installs nothing: docs/gpu.md lists what $(PYTHON) needs.
gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch finds no CUDA card')"
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest --noconftest -W default -n auto --maxprocesses 12 tests/backends/gpu
	$(PYTHON) -m benchmarks.gpu $(DATA)

# Any Python 3 can install uv. It runs outside the checkout, where pyenv does not insist on .python-version.
.uv/installed: constraints.txt
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/$(SCRIPTS)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv
	touch $@

# uv finds the interpreter that .python-version names, or downloads it. --seed adds pip, for the optional parts.
.venv/created: .python-version | .uv/installed
	$(UV) venv --quiet --clear --seed .venv
	touch $@

.venv/installed: .venv/created pyproject.toml constraints.txt | .uv/installed
	$(INSTALL) --editable .
	touch $@

# The tests load NIR exports into these peers, which require packages that their neurons do not need.
.venv/installed-test: .venv/installed
	$(INSTALL) --editable '.[test]'
	$(INSTALL) --no-deps --only-binary :all: spikingjelly sinabs
	touch $@
