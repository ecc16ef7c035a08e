name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  ci:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/rust
      - run: cargo xtask ci

  downloads:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { command: adapters, python: "3.11" }
          - { command: divergence, python: "3.11" }
          - { command: llama, python: "3.11" }
          - { command: python, python: "3.11" }
          - { command: python --oldest, python: "3.10" }
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/rust
        with:
          cache-key: ${{ matrix.command }}
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: cargo xtask ${{ matrix.command }}
      - if: matrix.command == 'llama'
        run: make -C crates/llama-cpp lint LLAMA_CPP="$(echo "$PWD"/target/llama/llama_cpp_python-*/vendor/llama.cpp)"

  python-lints:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install ruff==0.17.8 mypy==2.5.0
      - run: ruff format --check . && ruff check .
      - run: (cd benches/peers && mypy) && (cd crates/python && mypy)

  oldest-rust:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    env:
      RUSTUP_TOOLCHAIN: "1.94"
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/rust
      - run: cargo check --locked --workspace --exclude tilewise --exclude xtask
      - run: cargo check --locked --manifest-path crates/candle/Cargo.toml
