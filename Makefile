PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
LOWEST := .venv-lowest
# These use every dependency, and take about a minute. Left out are those that need other queues' packages, and the
# one that lists what a command loads, since the oldest Typer always loads Rich.
LOWEST_TESTS := tests/cli tests/schedules tests/transfer --ignore tests/cli/test_start_up.py \
	--ignore tests/transfer/sources/test_real_queues.py --ignore tests/transfer/sources/test_source_hazards.py \
	tests/contrib/test_django.py \
	tests/archive/deletion/test_legal.py tests/archive/query/test_matching.py tests/queue/test_secret_values.py \
	tests/queue/test_tracing.py tests/queue/test_transactions.py tests/store/test_mysql_servers.py \
	tests/web/test_web_access.py tests/web/test_web_api.py tests/web/test_web_commands.py \
	tests/web/test_web_monitoring.py -k 'test_transactions or test_mysql_servers or not (postgresql or mysql)'

.PHONY: demo test test-lowest install-lowest lint bench chaos

demo: $(VENV)/.core
	@$(BIN)/afterwork demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 4 --dist worksteal $(ARGS)

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -n 3 $(or $(ARGS),$(LOWEST_TESTS))

install-lowest: $(LOWEST)/.installed

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

chaos: $(VENV)/.dev
	$(BIN)/python tests/chaos $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Some of the other tools that `dev` has need newer versions than these.
$(LOWEST)/.installed: pyproject.toml constraints-lowest.txt
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install --quiet --disable-pip-version-check --constraint constraints-lowest.txt \
		--editable '.[postgres,mysql,parquet,encryption,metrics,traces,web,django]' \
		aiosqlite asyncmy duckdb greenlet httpx hypothesis opentelemetry-sdk pytest pytest-timeout pytest-xdist pyyaml
	@touch $@

$(VENV)/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	@touch $@ $(VENV)/.core
