# Each target makes the virtual environment that it needs. Nothing here needs a GPU.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test fuzz lint

demo: $(VENV)/.installed
	$(BIN)/python examples/axpy/demo.py
	$(BIN)/opspec check --jobs 2

# Many tests start a Python of their own, which is quicker with cached bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal
FUZZING := tests/ops/test_fuzz_library.py

test: $(VENV)/.installed
	$(PYTEST) --ignore $(FUZZING)

fuzz: $(VENV)/.installed
	$(PYTEST) $(FUZZING)

lint: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e ".[lint]"
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "opspec needs Python 3.11 or later: try make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e ".[test]"
	touch $@
