# Everything installs into .venv. It needs Rust 1.93 or later, and Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
export PYO3_PYTHON := $(abspath $(BIN)/python)

.PHONY: test test-arm lint format install race

test: install
	tests/software_gpu
	tests/browser --install
	cargo test --locked --workspace --exclude pi2-bindings --exclude pi2-benches --features pi2-gpu/wgpu
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# On x86-64 Debian. It installs a cross compiler and an emulator if they are missing.
test-arm: install
	tests/arm/run

lint: install
	cargo fmt --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest powerinfer2._core

format: .venv/ready
	cargo fmt
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

race: install
	$(BIN)/python benches/race/speed.py

# The tests run against the wheel, as users get it.
install: .venv/ready
	$(BIN)/pip install --quiet .

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --group dev
	touch $@
