# CI installs the lock. This tests both ends of the ranges in pyproject.toml.
name: Dependency ranges

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        resolution: [highest, lowest-direct]
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install uv
      - run: uv venv && uv pip install --no-cache --resolution ${{ matrix.resolution }} -e ".[test]"
      # The committed tables hold for the lock alone: another Pillow draws the demo's clips slightly differently.
      - run: .venv/bin/pytest -k "not regenerates_what_is_committed"
      - run: .venv/bin/madlib reproduce --out regenerated
