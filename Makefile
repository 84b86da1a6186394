PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# These end with make, even if it gets SIGKILL. tests/lab/janitor.py then ends what they started.
TIED := exec setpriv --pdeathsig KILL
RUN := PYTHONPATH=tests $(TIED) $(BIN)/python -m
PYTEST := $(TIED) $(BIN)/pytest -n 5

.PHONY: demo test test-pairs test-all test-fast test-end-to-end test-slow test-binary lint chaos kills stops bench kubelet binary install

demo: $(VENV)/.demo $(VENV)/.installed
	@$(RUN) tools.demo

test: install
	$(RUN) lab.tools
	$(PYTEST) --depth=quick $(ARGS)

test-pairs: install
	$(RUN) lab.tools
	$(PYTEST) --depth=pairs $(ARGS)

test-all: install
	$(RUN) lab.tools
	$(PYTEST) $(ARGS)
	$(MAKE) test-binary

# The tests that need no Python beside the program, and no imitation of an older kernel.
test-binary: install
	$(BIN)/python -m binary.build
	LAB_TFINIT=$(CURDIR)/dist/tfinit $(PYTEST) -k 'not (6.1 or pidfd or portable or a_fault_in)' $(ARGS) \
	    $(patsubst %,tests/fast/test_%.py,check hook shield_link) \
	    $(patsubst %,tests/end_to_end/test_%.py,stop failures recovery backends prestop) \
	    $(patsubst %,tests/end_to_end/test_%.py,shield shield_invisible journal plugin_cache) \
	    $(patsubst %,tests/end_to_end/test_%.py,leases news retry settings)

test-fast test-end-to-end test-slow: test-%: install
	$(PYTEST) -o testpaths=tests/$(subst -,_,$*) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

chaos kills stops bench: install
	$(RUN) tools.$@ $(ARGS)

kubelet: install
	$(BIN)/python -m binary.build
	$(RUN) tools.kubelet $(ARGS)

binary: install
	$(BIN)/python -m binary.build $(ARGS)

install: $(VENV)/.dev $(VENV)/.installed

$(VENV)/.demo: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt '.[demo]'
	@touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(BIN)/pip install --quiet -c constraints.txt '.[dev]'
	@touch $@

# A real installation, not an editable one: the tests run the program as users get it.
# Without isolation, so that an edit to the source needs no network.
$(VENV)/.installed: $(VENV)/.demo $(shell find src -name '*.py')
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --force-reinstall .
	@touch $@
