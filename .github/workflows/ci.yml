name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal --component clippy --component rustfmt --no-self-update
      - run: rustup default 1.95
      - run: cargo xtask ci

  python:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", flags: "" }
          - { python: "3.10", flags: "--oldest" }
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: cargo xtask python ${{ matrix.flags }}

  oldest-rust:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.94 --profile minimal --no-self-update
      - run: cargo +1.94 check --locked --workspace --exclude tilewise
