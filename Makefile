# Every target sets up .venv first. It needs only Python 3.11 or newer, and make.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Each process takes a run of neighbouring tests, so that few fixtures are fitted twice.
PYTEST := $(BIN)/pytest -n 2 --dist worksteal

.PHONY: install demo test test-quick lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable ".[backbone,bench,cluster,dev]"
	$(BIN)/python -m compileall -q src
	touch $@

demo: install
	$(BIN)/dubito demo --out build/demo

test: install
	$(PYTEST) $(TESTS)

test-quick: install
	$(PYTEST) -m "not slow"

lint: install
	$(BIN)/ruff check src tests
	$(BIN)/ruff format --check src tests
	$(BIN)/mypy
	$(BIN)/lint-imports
