name: Weekly

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  slow-checks:
    strategy:
      fail-fast: false
      matrix:
        include:
          - command: sanitize
            setup: rustup toolchain install nightly --profile minimal --component miri,rust-src
          - command: cross
            setup: |
              sudo apt-get update
              sudo apt-get install -y qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
              rustup target add aarch64-unknown-linux-gnu wasm32-unknown-unknown
          - command: package
            setup: "true"
          - command: semver "$(git rev-list -1 --before='1 week ago' HEAD)"
            setup: cargo install cargo-semver-checks --locked
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: ./.github/actions/rust
        with:
          cache-key: ${{ strategy.job-index }}
      - run: ${{ matrix.setup }}
      - run: cargo xtask ${{ matrix.command }}
