PYTHON ?= $(firstword $(foreach name,python3 python3.14 python3.13 python3.12 python3.11,\
	$(shell $(name) -c 'import sys; print("$(name)" * (sys.version_info >= (3, 11)))' 2>/dev/null)))
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python .venv --constraint constraints.txt

SERVICES := kafka or ray or s3
CHOSEN := $(if $(MARK),($(MARK)) and )
WITH_SERVICES := $(if $(MARK),$(if $(filter kafka ray s3 not,$(MARK)),services),services)
# Two tests at a time with a thread each get through more than one test with every core.
# Those of the group real_model run in turn, since each needs about 10 GB.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup
# pytest ends with 5 when a marker has no tests on one side.
EITHER := || test $$? = 5

.PHONY: demo test test-all sglang services kafka lint pins

demo: .venv/plain
	$(BIN)/rollbook demo

test: .venv/dev
	$(PYTEST) -m "not (slow or sglang or browser or $(SERVICES))"

# Every test, or those of some markers: make test-all MARK=kafka
test-all: .venv/dev $(if $(MARK),$(findstring sglang,$(MARK)),sglang) $(WITH_SERVICES)
	$(PYTEST) -m "$(CHOSEN)not ($(SERVICES))" $(EITHER)
	$(if $(WITH_SERVICES),tests/loopback $(BIN)/pytest -m "$(CHOSEN)($(SERVICES))" $(EITHER))

# Apache Kafka on loopback, until Ctrl-C: make kafka BROKERS=3
kafka: .venv/dev
	$(BIN)/python -m rollbook.infra.kafka.brokers $(BROKERS)

# Kafka's jars, an S3 server, kcat and Compose. It needs Java 17, Maven and micromamba.
services: .venv/dev .venv-services/ready
	$(BIN)/python -c 'from rollbook.infra.kafka import brokers; brokers.fetch()'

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

.venv/dev: tests/support/peers.txt pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[dev]'
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv --no-deps --target .venv/peers \
		--requirement tests/support/peers.txt
	@touch $@

.venv-sglang/ready: infra/sglang-cpu/requirements.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-sglang
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv-sglang --no-deps --requirement $<
	cp -R infra/sglang-cpu/shims/* .venv-sglang/lib/python*/site-packages/
	@touch $@

.venv-services/ready:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-services --channel conda-forge seaweedfs=4.18 kafkacat=1.7.1 \
		docker-compose=5.5.1
	@touch $@
