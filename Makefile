PYTHON ?= $(firstword $(foreach name,python3 python3.14 python3.13 python3.12 python3.11,\
	$(shell $(name) -c 'import sys; print("$(name)" * (sys.version_info >= (3, 11)))' 2>/dev/null)))
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python .venv --constraint constraints.txt

.PHONY: demo test test-all sglang lint pins

demo: .venv/plain
	$(BIN)/rollbook demo

test: .venv/dev
	$(BIN)/pytest -m "not slow and not sglang"

# Every test, or those of one marker: make test-all MARK=slow
test-all: .venv/dev sglang
	$(BIN)/pytest -m "$(MARK)"

# SGLang for a machine with no GPU, in an environment of its own
sglang: .venv-sglang/ready

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

pins: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		--output-file constraints.txt pyproject.toml

$(BIN)/uv:
	$(if $(PYTHON),,$(error Rollbook needs Python 3.11 or later; name one with PYTHON=...))
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt uv

.venv/plain: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[dev]'
	@touch $@

.venv-sglang/ready: infra/sglang-cpu/requirements.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-sglang
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv-sglang --no-deps --requirement $<
	cp -R infra/sglang-cpu/shims/* .venv-sglang/lib/python*/site-packages/
	@touch $@
