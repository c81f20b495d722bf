# Checked with actionlint, and not yet run.
name: Apple Silicon

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test-and-bench:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: uv run pytest
      # The hosted runner has 7 GB of memory, too little for two copies of the default model.
      - name: mlx-fill bench, beside mlx_lm.server
        shell: bash
        run: uv run python -m benchmarks.compare --weights HuggingFaceTB/SmolLM2-360M-Instruct | tee -a "$GITHUB_STEP_SUMMARY"
