# Each target sets up .venv first, if need be.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := $(sort $(shell find api scheduler cost_model targets primitives programs -name '*.py'))

.PHONY: demo test lint setup FORCE

demo: setup
	$(BIN)/tilewright tune matmul --seconds 30

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p tilewright

setup: .venv/installed

# mypy and editors follow only a strict editable install, which links each file on its own.
.venv/installed: setup.cfg .venv/sources
	$(BIN)/pip install --quiet -e '.[dev]' --config-settings editable_mode=strict
	@touch $@

.venv/sources: FORCE | $(BIN)/pip
	@test -d build && echo $(SOURCES) | cmp -s - $@ || echo $(SOURCES) > $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
