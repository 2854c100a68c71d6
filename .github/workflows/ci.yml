name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    container:
      # The tests need Debian 12's packages, and the right to make network namespaces.
      image: python:3.11-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # the releases are built from their commits
      - uses: dtolnay/rust-toolchain@stable
        with:
          components: clippy, rustfmt
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run

  package:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04, from: wheel sdist git }
          - { arch: aarch64, runner: ubuntu-24.04-arm, from: wheel }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    container:
      image: python:3.11-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # pip clones from the checkout
      - uses: dtolnay/rust-toolchain@stable
        with:
          components: clippy
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: git config --global --add safe.directory '*'
      - run: apt-get update && apt-get install -y --no-install-recommends iproute2 nftables ethtool
      - name: Check the Rust code
        if: matrix.arch == 'aarch64'
        run: |
          cargo clippy --locked --workspace --all-targets -- -D warnings
          cargo test --locked --profile checked -p burstwire-core -p burstwire-group
      - name: Build the abi3 and the free-threaded wheel, install each package, and run the suites on each wheel
        run: |
          pythons=$(.ci/install-pythons)
          make --keep-going check-package test-wheel \
            FROM='${{ matrix.from }}' ON="$pythons" SUITES='tests/conformance tests/group'
      - uses: actions/upload-artifact@v6
        with:
          name: dist-${{ matrix.arch }}
          path: dist/
          if-no-files-found: error
