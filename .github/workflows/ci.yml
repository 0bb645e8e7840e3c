name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  make:
    name: ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: lint, python: "3.11" }
          - { target: types, python: "3.11" }
          - { target: test, python: "3.11", mpi: true }
          - { target: test-hardware-stack, python: "3.8", mpi: true }
          - { target: coverage, python: "3.11", mpi: true }
          - { target: test-packaging, python: "3.11" }
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: ${{ matrix.python }}
      - name: Install mpirun
        if: matrix.mpi
        run: sudo apt-get update && sudo apt-get install --yes openmpi-bin
      - run: make ${{ matrix.target }}
