PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
export VIRTUAL_ENV := $(CURDIR)/$(VENV)
export PYO3_PYTHON := $(CURDIR)/$(BIN)/python
unexport CONDA_PREFIX

.PHONY: demo build test soak lint bench wheel check-package clean

demo: build
	$(BIN)/burstwire perf

build: $(VENV)/.base
	$(BIN)/maturin develop --release --locked --quiet

test: build $(VENV)/.test
	cargo test --locked --profile checked --workspace --exclude burstwire-bindings
	$(BIN)/pytest

soak: build $(VENV)/.test
	$(BIN)/pytest --soak -m soak

lint: build $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest burstwire._core

bench: build $(VENV)/.test $(VENV)/.bench
	$(BIN)/pytest benches
	$(BIN)/python -m benches.compare $(ARGS)

wheel: $(VENV)/.package
	.ci/build-wheel

check-package: $(VENV)/.package
	.ci/check-package $(FROM)

clean:
	rm -rf $(VENV) target build dist python/burstwire/*.so

$(VENV)/.base:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1' 'maturin>=1.9.4,<2'
	touch $@

$(VENV)/.%: pyproject.toml $(VENV)/.base
	$(BIN)/pip install --quiet --group $*
	touch $@
