name: Dependency audit

on:
  pull_request:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  pip-audit:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    strategy:
      fail-fast: false
      matrix:
        # A fresh install gets the highest versions. An existing environment may keep the lowest.
        resolution: [highest, lowest-direct]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: python -m pip install pip-audit uv
      - run: >-
          uv pip compile pyproject.toml --extra export --resolution ${{ matrix.resolution }}
          --output-file requirements.txt
      - run: pip-audit --strict --no-deps --disable-pip --requirement requirements.txt
