name: CI

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      select:
        description: Sessions and narrowing, such as disagg-90-* --only spawn
        required: true

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true

jobs:
  cpu:
    name: ${{ matrix.session }}
    if: github.event_name != 'workflow_dispatch'
    strategy:
      fail-fast: false
      matrix:
        # The slow tests run only at night.
        session: ${{ fromJSON(github.event_name == 'schedule' && '["lint", "tests", "tests-full"]' || '["lint", "tests"]') }}
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install nox
      - if: matrix.session != 'lint'
        run: sudo apt-get update && sudo apt-get install -y docker-registry
      - env:
          SESSION: ${{ matrix.session }}
        run: exec nox -s "$SESSION"

  # The variable GPUMATRIX_SM names the SMs that have a runner, such as 80,90. A job for any other would wait for a day.
  # --allow-skips leaves out the sessions for several nodes.
  gpu:
    if: github.event_name == 'workflow_dispatch' || (github.event_name != 'push' && vars.GPUMATRIX_SM != '')
    uses: ./.github/workflows/gpu.yml
    with:
      select: >-
        ${{ inputs.select
        || format('--allow-skips --sm {0} {1}', vars.GPUMATRIX_SM, github.event_name == 'pull_request' && '--tag pr' || '') }}
      runner-gpus: ${{ vars.GPUMATRIX_RUNNER_GPUS }}
