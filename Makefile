PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUN := PYTHONPATH=tests $(BIN)/python -m

.PHONY: demo test lint chaos bench install

demo: install
	@$(RUN) tools.demo

test: install
	$(RUN) lab.tools
	$(BIN)/pytest -n 3 $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

chaos: install
	$(RUN) tools.chaos $(ARGS)

bench: install
	$(RUN) tools.bench $(ARGS)

# A real installation, not an editable one: the tests run the program as users get it.
install: $(VENV)/.installed

$(VENV)/.tools: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt '.[dev]'
	@touch $@

$(VENV)/.installed: $(VENV)/.tools $(shell find src -name '*.py')
	$(BIN)/pip install --quiet --no-deps --force-reinstall .
	@touch $@
