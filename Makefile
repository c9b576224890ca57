PYTHON ?= python3
BIN := .venv/bin
# One of PyTorch's own builds, such as cpu or cu126, in place of PyPI's.
TORCH ?=
BUILD_INPUTS := pyproject.toml setup.py $(wildcard kernels/cpu/csrc/*)

.PHONY: serve test test-all test-exhaustive lint format constraints bench gpu-check

serve: .venv/.installed
	$(BIN)/vergence serve $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest -m "not slow" --numprocesses 2 --dist loadfile $(ARGS)

test-all: test .venv/oldest-triton
	$(BIN)/pytest -m "slow and not all_cores and not exhaustive" --numprocesses 2 --dist loadfile $(ARGS)
	$(BIN)/pytest -m "all_cores and not exhaustive" $(ARGS) || test $$? = 5  # 5: ARGS selects none

test-exhaustive: .venv/.installed-dev
	$(BIN)/pytest -m exhaustive $(ARGS)

lint: .venv/.installed-dev .venv/layout/vergence
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	PYTHONPATH=.venv/layout $(BIN)/lint-imports --no-cache --no-logo

format: .venv/.installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Upgrades every package, and records the result. Run the tests before you commit it.
constraints: | $(BIN)/pip
	$(BIN)/pip install --upgrade --upgrade-strategy eager --editable '.[dev]'
	$(BIN)/pip freeze --exclude-editable > constraints.txt

bench: .venv/.installed-dev
	$(BIN)/vergence bench $(ARGS)

gpu-check: .venv/.installed
	$(BIN)/python -m vergence.bench.gpu_check $(ARGS)

# import-linter needs the folders laid out as they are installed.
.venv/layout/vergence: | $(BIN)/pip
	mkdir -p $@
	ln -s $(addprefix ../../../,bench engine frontend kernels workers) $@

# The GPU kernels are compiled with the oldest supported Triton too.
.venv/oldest-triton: | $(BIN)/pip
	$(BIN)/pip install --no-deps --target $@ 'triton==3.6.*'

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(if $(TORCH),$(BIN)/pip install torch --index-url https://download.pytorch.org/whl/$(TORCH))
	$(BIN)/pip install --editable .
	touch $@

.venv/.installed-dev: $(BUILD_INPUTS) constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.installed
