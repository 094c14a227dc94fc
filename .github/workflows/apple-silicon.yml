# Runs the tests on a real Apple GPU, where the Metal stand-in steps aside.
name: Apple Silicon

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    # The GPU of a hosted runner is virtual, and reports less than an M1 can do: a failure there may be the runner's.
    # Set the variable MAC_RUNNER to the label of a Mac of your own to use that.
    runs-on: ${{ vars.MAC_RUNNER || 'macos-15' }}
    timeout-minutes: 60
    env:
      PYTORCH_MPS_HIGH_WATERMARK_RATIO: "0.0"  # on a virtual GPU, PyTorch's memory limit can refuse the smallest tensor
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Test
        run: ./run test --all
      - name: Require the GPU, without which the Metal tests are skipped
        run: |
          .venv/bin/python - <<END
          import mlx.core as mx
          import torch

          import unified_attn as ua

          assert ua.plan(ua.softmax, mx.zeros(8)).backend == "metal"
          assert ua.plan(ua.softmax, torch.zeros(8, device="mps")).backend == "metal"
          END
