name: Release

# Running it by hand builds everything and publishes nothing.
on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  source:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - run: pipx run build --sdist
      - name: Check that the tag names this version
        if: github.event_name == 'push'
        run: test -f "dist/powerinfer2-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: source
          path: dist/*.tar.gz
          if-no-files-found: error

  # pyproject.toml has cibuildwheel's settings.
  wheels:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-latest, platform: linux, arch: x86_64 }
          - { runner: ubuntu-24.04-arm, platform: linux, arch: aarch64 }
          - { runner: macos-latest, platform: macos, arch: arm64 }
          - { runner: ubuntu-latest, platform: android, arch: arm64_v8a }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      - run: pip install "cibuildwheel~=4.4" pyelftools
      - run: cibuildwheel --platform ${{ matrix.platform }} --archs ${{ matrix.arch }} --output-dir dist
      - name: Check the page alignment and the needed libraries
        if: matrix.platform == 'android'
        run: python .github/scripts/check_android_wheel.py dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.platform }}-${{ matrix.arch }}
          path: dist/*.whl
          if-no-files-found: error

  publish:
    if: github.event_name == 'push'
    needs: [source, wheels]
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write # Trusted publishing: PyPI takes this job's identity in place of a token.
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
