# Needs Python 3.10 or later and Rust. Everything else is installed into .venv.
PYTHON ?= python3
export VIRTUAL_ENV := $(CURDIR)/.venv
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)
BIN := .venv/bin

.PHONY: build demo test lint test-gpu

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/installed: pyproject.toml $(BIN)/uv
	$(BIN)/uv pip install --quiet -r pyproject.toml --group dev
	touch $@

build: .venv/installed
	$(BIN)/maturin develop --release --uv

demo: build
	$(BIN)/python examples/imbalance.py logs/demo
	$(BIN)/lightning-memprof merge logs/demo

lint: .venv/installed
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- --deny warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

test: lint build
	cargo test --workspace
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not gpu"

test-gpu: build
	$(BIN)/pytest -m gpu
