# Every target sets up .venv first. It needs only Python 3.11 or newer, and make.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
CODE := src tests examples scripts
# Each process takes a run of neighbouring tests, so that few fixtures are fitted twice.
PYTEST := $(BIN)/pytest -n 2 --dist worksteal

.PHONY: install demo test test-quick lint docs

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
	$(BIN)/ruff check $(CODE)
	$(BIN)/ruff format --check $(CODE)
	$(BIN)/mypy
	$(BIN)/lint-imports

# A broken link or anchor fails it.
docs: install
	$(BIN)/mkdocs build --strict
