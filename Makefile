PYTHON ?= python3
# The interpreters for `wheel` and `test-wheel`, as commands or paths.
ON ?= python
FROM ?= wheel sdist git
VENV := .venv
BIN := $(VENV)/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
export VIRTUAL_ENV := $(CURDIR)/$(VENV)
export PYO3_PYTHON := $(CURDIR)/$(BIN)/python
export PIP_DISABLE_PIP_VERSION_CHECK := 1
unexport CONDA_PREFIX
# `make test` runs these two lists beside the rest. The three take about as long, and wait enough to fit two cores.
WITH_CONFORMANCE := tests/conformance tests/cm tests/params tests/send_ring tests/sa
WITH_GROUPS := tests/group tests/simulation tests/objects tests/aio tests/docs tests/package
TORCH_BENCHES := benches/test_objects.py benches/test_groups.py
ON_LANES := --transport udp --lanes -k 'not uvloop' tests/scenarios/test_large_messages.py \
	$(foreach name,messages transfers read_ahead timeouts closing,tests/conformance/test_$(name).py)
WHEEL_TESTS := $(addprefix test-wheel-on-,$(ON))

.PHONY: demo build test test-host test-conformance test-groups test-tcp test-encrypted test-others test-torch test-rdma test-release releases soak loom fuzz lint bench wheel check-package test-wheel $(WHEEL_TESTS) test-aarch64 clean

demo: build
	@$(BIN)/burstwire perf

build: $(VENV)/.base
	@echo 'Compiling burstwire. The first time, this takes a minute or two.'
	@log=$$($(BIN)/maturin develop --release --locked --quiet 2>&1) || { printf '%s\n' "$$log" >&2; exit 1; }

test: build $(VENV)/.test
	cargo test --locked --profile checked --workspace --exclude burstwire-bindings
	$(MAKE) --jobs=3 --keep-going --output-sync --assume-old=build test-host test-conformance test-groups

test-host: build $(VENV)/.test
	$(BIN)/pytest $(addprefix --ignore ,$(WITH_CONFORMANCE) $(WITH_GROUPS) tests/rdma tests/release tests/torch)

test-conformance: build $(VENV)/.test
	$(BIN)/pytest $(WITH_CONFORMANCE)

test-groups: build $(VENV)/.test
	$(BIN)/pytest $(WITH_GROUPS)

test-tcp: build $(VENV)/.test
	$(BIN)/pytest tests/conformance tests/scenarios --transport tcp
	$(BIN)/pytest $(ON_LANES)

test-encrypted: build $(VENV)/.test
	$(BIN)/pytest tests/conformance tests/scenarios --transport udp --transport tcp --encrypt -k 'not asyncio and not uvloop'
	$(BIN)/pytest $(ON_LANES) --encrypt

test-torch: build $(VENV)/.test $(VENV)/.torch
	$(BIN)/pytest tests/torch $(TORCH_BENCHES)

# In emulated guests, this takes as long as all of `make test`.
test-rdma: build $(VENV)/.test
	$(BIN)/pytest tests/rdma

test-release: build releases $(VENV)/.test
	$(BIN)/pytest tests/release

test-others:
	$(MAKE) --jobs=1 --assume-old=build test-release loom
	$(BIN)/pytest benches --benchmark-disable --quiet $(addprefix --ignore ,$(TORCH_BENCHES))

releases: $(VENV)/.base
	$(BIN)/python -m tests.release.builds

soak: build $(VENV)/.test
	$(BIN)/pytest --soak -m soak

loom:
	cargo test --locked -p burstwire-core --profile checked --features loom --lib models

FUZZ_SECONDS ?= 600
fuzz: build $(VENV)/.test
	for target in packets ring frames; do \
		cargo +nightly fuzz run --fuzz-dir rust/fuzz -O -a -s none $$target -- \
			-max_total_time=$(FUZZ_SECONDS) -max_len=1024 -len_control=0 -timeout=60 || exit 1; \
	done
	FUZZ_SECONDS=$(FUZZ_SECONDS) $(BIN)/pytest -s --timeout=0 tests/*/test_fuzz_*.py

lint: build $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked -p burstwire-core --all-targets --features loom -- -D warnings
	cargo fmt --manifest-path rust/fuzz/Cargo.toml --check
	cargo clippy --locked --manifest-path rust/fuzz/Cargo.toml --target-dir target --no-default-features -- -D warnings
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest burstwire._core

bench: build releases $(VENV)/.test $(VENV)/.bench $(VENV)/.torch
	$(BIN)/pytest benches
	$(BIN)/python -m benches $(ARGS)

wheel: $(VENV)/.package
	.ci/build-wheel $(ON)

check-package: $(VENV)/.package $(filter wheel,$(FROM))
	.ci/check-package $(FROM)

test-wheel: $(WHEEL_TESTS)

$(WHEEL_TESTS): test-wheel-on-%: wheel
	.ci/test-wheel $* $(or $(SUITES),tests/conformance)

# Emulation is some twenty times as slow, so a test has longer before it counts as hung.
# An idle endpoint takes up to 1.6% of a core there, too near its test's 2% without --slowdown.
# 64 ranks do not finish there within the 110 s that their test allows.
test-aarch64: $(VENV)/.package
	CARGO_BUILD_TARGET=aarch64-unknown-linux-gnu .ci/build-wheel
	tests/platforms/aarch64.sh dist/burstwire-*.whl python3 -m pytest --timeout=2400 --slowdown=2 $(or $(SUITES),tests/conformance tests/group) \
		--deselect tests/group/test_scale.py::test_64_ranks_commit_under_512_mib_of_shared_memory

clean:
	rm -rf $(VENV) target build dist python/burstwire/*.so

$(VENV)/.base:
	@echo 'Installing the build tools into $(VENV).'
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/pip install --quiet 'pip>=25.1' 'maturin>=1.9.4,<2'
	@touch $@

$(VENV)/.%: pyproject.toml $(VENV)/.base
	@echo 'Installing the dependency group "$*" into $(VENV).'
	@$(BIN)/pip install --quiet --group $*
	@touch $@
