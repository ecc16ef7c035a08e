name: Release

on:
  push:
    tags: ["v*"]
  # By hand, it builds and checks everything, and publishes nothing.
  workflow_dispatch:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          # These images have glibc 2.28, the oldest that PyTorch's wheels run on.
          - { os: ubuntu-latest, container: quay.io/pypa/manylinux_2_28_x86_64 }
          - { os: ubuntu-24.04-arm, container: quay.io/pypa/manylinux_2_28_aarch64 }
          - { os: macos-latest }
          - { os: windows-latest }
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.container }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - if: matrix.container
        run: |
          curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs | sh -s -- -y --default-toolchain none
          printf '%s\n' "$HOME/.cargo/bin" /opt/python/cp311-cp311/bin >> "$GITHUB_PATH"
      - if: ${{ !matrix.container }}
        uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # A release is built without the cache of other runs.
      - run: rustup toolchain install ${{ env.RUSTUP_TOOLCHAIN }} --profile minimal --no-self-update
      - run: cargo xtask release build
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: target/dist
          if-no-files-found: error

  check:
    strategy:
      matrix:
        command: [ci, package, python, release publish --dry-run]
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/rust
        with:
          cache-key: ${{ strategy.job-index }}
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: cargo xtask ${{ matrix.command }}

  publish:
    if: github.event_name == 'push'
    needs: [build, check]
    runs-on: ubuntu-latest
    timeout-minutes: 45
    environment: release
    permissions:
      contents: write
      # For PyPI's trusted publishing.
      id-token: write
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
      - run: cargo xtask release publish
        env:
          CARGO_REGISTRY_TOKEN: ${{ secrets.CARGO_REGISTRY_TOKEN }}
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          path: target/dist
      - name: Gather the wheels, and one copy of the source package
        run: |
          mkdir target/pypi
          cp target/dist/*/python/*.whl target/dist/dist-ubuntu-latest/python/*.tar.gz target/pypi
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: target/pypi
          skip-existing: true
      - run: gh release create "$GITHUB_REF_NAME" --notes-file docs/changelog.md target/dist/*/*.tar.gz
        env:
          GH_TOKEN: ${{ github.token }}
