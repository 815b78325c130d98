BIN := .venv/bin
PYTEST := $(BIN)/pytest --dist loadgroup --no-loadscope-reorder --durations 10 --tb short
EVERYTHING := --all-extras --no-extra trl --no-extra verl
AT_ONCE := --jobs --no-print-directory

.PHONY: setup test-setup packages bytecode guest test-packages demo test test-slow test-trainers test-agents train soak lint surface bench

setup: packages
	@$(MAKE) $(AT_ONCE) bytecode guest

test-setup: packages
	@$(MAKE) $(AT_ONCE) bytecode guest test-packages

packages:
	@scripts/system-packages run
	@scripts/python-packages $(EVERYTHING)

# Compiled now, since with PYTHONDONTWRITEBYTECODE set every command would compile it all again.
bytecode:
	@echo "Compiling the Python packages, which takes a minute the first time"
	@nice scripts/python-packages $(EVERYTHING) --compile-bytecode

guest:
	@$(BIN)/treesearch setup

test-packages:
	@scripts/system-packages test

demo:
	@scripts/system-packages run
	@scripts/python-packages --inexact --no-dev
	@echo "Compiling the Python packages"
	@scripts/python-packages --inexact --no-dev --compile-bytecode
	@$(BIN)/treesearch setup
	@$(BIN)/treesearch demo

test: test-setup
	$(PYTEST) --numprocesses 2 -m "not slow"

test-slow: test-setup
	@scripts/system-packages slow
	$(PYTEST) --numprocesses 3 -m slow
	@scripts/trainer-packages trl
	.venv-trl/bin/pytest tests/trainers/test_trl.py -k test_a_step

test-trainers: test-setup
	@scripts/trainer-packages trl
	.venv-trl/bin/pytest tests/trainers/test_sampler.py tests/trainers/test_trl.py
	@scripts/trainer-packages verl
	.venv-verl/bin/pytest tests/trainers/test_verl.py

test-agents: test-setup
	$(BIN)/pytest tests/agents

train: setup
	@scripts/trainer-packages trl
	.venv-trl/bin/python -u examples/train/train.py $(OPTIONS)

soak: setup
	SOAK_KILLS=$${SOAK_KILLS:-200} $(BIN)/pytest -s tests/reliability/test_kills.py
	SOAK_ROLLBACKS=$${SOAK_ROLLBACKS:-200} $(BIN)/pytest tests/treesearch/test_sandbox_verbs.py -k no_reply

lint: packages
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

surface: setup
	$(BIN)/python -m tests.surface

bench: setup
	@scripts/system-packages bench
	@mkdir -p bench/results
	$(BIN)/pytest bench --timeout 3600 --benchmark-json bench/results/pytest-benchmark.json
