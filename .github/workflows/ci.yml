name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { rust: "1.93", python: "3.11" }
          - { rust: "1.95", python: "3.14" }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: rustup toolchain install ${{ matrix.rust }} --profile minimal && rustup default ${{ matrix.rust }}
      - run: rustup component add rustfmt clippy
      - run: make lint test

  # The arm64 Python comes from Debian's archive, which Ubuntu's does not mirror.
  arm:
    runs-on: ubuntu-latest
    container: rust:1.93-bookworm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: apt-get update && apt-get install -y python3-venv
      - run: make test-arm
