# Started by hand only: a pull request from a stranger must never run on a self-hosted machine.
name: Real IPUs

on:
  workflow_dispatch:

permissions:
  contents: read

# The tests need the machine's IPUs to themselves.
concurrency:
  group: real-ipus

jobs:
  test-ipu:
    runs-on: [self-hosted, linux, ipu]
    timeout-minutes: 360
    env:
      POPLAR_SDK: ${{ vars.POPLAR_SDK }}
      IPU_VENV: ${{ vars.IPU_VENV }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: Test
        run: |
          # shellcheck source=/dev/null
          source "${POPLAR_SDK:?Set this repository variable to the folder of the Poplar SDK.}/enable"
          # shellcheck source=/dev/null
          source "${IPU_VENV:?Set this repository variable to a virtual environment with PopTorch.}/bin/activate"
          python -m pip install --editable .
          python -m lightning_ipu doctor
          make test-ipu
