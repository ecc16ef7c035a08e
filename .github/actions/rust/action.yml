name: Rust
description: Installs the toolchain that RUSTUP_TOOLCHAIN names, and caches the builds of dependencies.

inputs:
  cache-key:
    description: Tells apart the runs of one job that build different things.
    default: ""

runs:
  using: composite
  steps:
    - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt,rust-src --no-self-update
      shell: bash
    - uses: Swatinem/rust-cache@v2
      with:
        key: ${{ inputs.cache-key }}
