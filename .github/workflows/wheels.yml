# Builds the wheels, and tests and times them on native hardware. The tests of `.ci/run` only emulate ARM.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make wheel
      - run: scripts/install-serving "$RUNNER_TEMP/serving" dist/cpu_ops-*.whl
      - name: Check and time the installed wheel
        working-directory: ${{ runner.temp }}
        run: |
          mkdir figures
          serving/bin/cpu-ops info --json | tee figures/info.json
          serving/bin/cpu-ops check
          serving/bin/cpu-ops bench --json > figures/bench.json
          serving/bin/cpu-ops bench --only quantized --json > figures/quantized.json
          serving/bin/cpu-ops layouts HuggingFaceTB/SmolLM2-360M-Instruct --json > figures/serving.json
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ runner.arch }}
          path: dist
      - uses: actions/upload-artifact@v4
        with:
          name: figures-${{ runner.arch }}
          path: ${{ runner.temp }}/figures
      - name: Run the tests
        run: |
          rm -rf "$RUNNER_TEMP/serving"
          make test
