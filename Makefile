# Each target installs what it needs. `.venv/bin/kit …` then works in this directory.
# .ci/setup installs uv into .tools/uv if PATH has no recent version.
WITH_UV := PATH="$(CURDIR)/.tools/uv/bin:$$PATH"
SEED ?= 1
# Without cached bytecode, every process that a test starts compiles the model SDKs again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test lint test-slow test-faults test-targets test-cluster test-live bench

setup:
	@.ci/setup
	@python=$$($(WITH_UV) .ci/find-python) && $(WITH_UV) uv sync --quiet --frozen --inexact --python "$$python"

demo: setup
	@.venv/bin/kit demo

test: setup
	.venv/bin/pytest -q -n 3 --dist worksteal

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

test-slow: setup
	.venv/bin/pytest -m slow

test-faults: setup
	SEED=$(SEED) .venv/bin/pytest -s -m faults tests/fault_injection

test-targets: setup
	tests/support/install_agent_programs
	.venv/bin/pytest -m targets tests/integration/agent_programs tests/system/agent_programs

test-cluster: setup
	.venv/bin/pytest -m cluster tests/cluster

test-live: setup
	.venv/bin/pytest -m live tests/live

bench: setup
	@$(WITH_UV) uv sync --quiet --frozen --inexact --group bench
	@test -x .tools/programs/bin/codex || tests/support/install_agent_programs
	.venv/bin/python -m benchmarks $(ROWS)
