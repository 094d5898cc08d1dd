# Runs a manifest's sessions on self-hosted runners. Any repository may call it: see docs/github-actions.md.
#
# Inputs reach a step only as variables. `env -S` splits them into words, with quotes but without globs or commands.
# `exec` makes gpumatrix the process that a cancel signals, and `2>&1` keeps errors inside its stop-commands.
name: GPU sessions

on:
  workflow_call:
    inputs:
      select:
        description: Sessions, narrowing and project options, as `gpumatrix list` takes them. Default is every session.
        type: string
        default: ""
      options:
        description: Further options of `gpumatrix run`, such as --runtime host.
        type: string
        default: ""
      labels:
        description: The runner's labels, with {sm} and {gpus} to fill in.
        type: string
        default: ""
      runner-gpus:
        description: The GPU counts that runners are labelled with.
        type: string
        default: ""
      cluster:
        description: With slurm, the runners are login nodes, and the sessions run on their cluster's nodes.
        type: string
        default: ""
      slurm-args:
        description: Further options of salloc, such as --partition=gpu.
        type: string
        default: ""
      shards:
        description: The most runners that share the launches of one build.
        type: number
        default: 1
      retries:
        description: How often a failed test is run again. Default is what the manifest says.
        type: string
        default: ""
      timeout-minutes:
        description: For each job.
        type: number
        default: 360
      submodules:
        description: As for actions/checkout.
        type: string
        default: "false"
      lfs:
        description: Fetch Git LFS files on the runners.
        type: boolean
        default: false
      name:
        description: Starts the artifacts' names. Give each call in one workflow its own.
        type: string
        default: gpumatrix
    secrets:
      token:
        description: Reads the repository of this workflow, if that is private and not the caller's.
        required: false

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  plan:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    outputs:
      matrix: ${{ steps.matrix.outputs.matrix }}
      sessions: ${{ steps.matrix.outputs.sessions }}
      timings: ${{ steps.timings.outputs.artifact }}
    steps:
      # These events check out the base branch. To check out the change instead would give its code their rights.
      - name: Refuse an event that would test other code than the change
        if: contains(fromJSON('["pull_request_target", "workflow_run", "issue_comment"]'), github.event_name)
        run: |
          echo "::error::On $GITHUB_EVENT_NAME, GitHub checks out the base branch, so the change would not be tested." \
            "Call this workflow on pull_request, push, merge_group, schedule or workflow_dispatch."
          exit 1
      - uses: actions/checkout@v6
        with:
          submodules: ${{ inputs.submodules }}
          persist-credentials: false
      - &fetch
        name: Fetch gpumatrix at this workflow's commit
        uses: actions/checkout@v6
        with:
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
          token: ${{ secrets.token || github.token }}
          path: .gpumatrix-source
          persist-credentials: false
      - &install
        name: Install gpumatrix
        id: install
        # Only the one program goes on PATH: the host runtime must still find the machine's own Python.
        run: |
          home="${SHARED_TEMP:-$RUNNER_TEMP}/gpumatrix"
          python3 -m venv "$home"
          "$home/bin/pip" install --quiet ./.gpumatrix-source
          rm -rf .gpumatrix-source
          mkdir "$home/path"
          ln -s ../bin/gpumatrix "$home/path"
          echo "$home/path" >> "$GITHUB_PATH"
      - name: Group the sessions into jobs
        id: matrix
        env:
          SELECT: ${{ inputs.select }}
          LABELS: ${{ inputs.labels }}
          RUNNER_GPUS: ${{ inputs.runner-gpus }}
          SHARDS: ${{ inputs.shards }}
          CLUSTER: ${{ inputs.cluster }}
          SLURM_ARGS: ${{ inputs.slurm-args }}
        run: >-
          exec env -S "gpumatrix matrix $SELECT" --labels="$LABELS" --runner-gpus="$RUNNER_GPUS" --shards="$SHARDS"
          ${CLUSTER:+"--cluster=$CLUSTER"} ${SLURM_ARGS:+"--slurm-args=$SLURM_ARGS"}
      # Only this job asks the cache, so every shard gets the same file, also one that is run again days later.
      - name: Restore the last run's timings
        uses: actions/cache/restore@v5
        with:
          path: &kept ${{ runner.temp }}/timings
          key: &key gpumatrix-timings/${{ inputs.name }}/${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: gpumatrix-timings/${{ inputs.name }}/
      - name: Settle this run's timings
        id: timings
        env:
          ARTIFACT: ${{ inputs.name }}-timings-attempt-${{ github.run_attempt }}
        run: |
          mkdir -p "$RUNNER_TEMP/timings"
          [ -f "$RUNNER_TEMP/timings/timings.json" ] || echo '{"format": 1}' > "$RUNNER_TEMP/timings/timings.json"
          echo "artifact=$ARTIFACT" >> "$GITHUB_OUTPUT"
      - name: Upload the timings
        uses: actions/upload-artifact@v7
        with:
          name: ${{ steps.timings.outputs.artifact }}
          path: *kept

  run:
    name: ${{ matrix.name }}
    needs: plan
    # A fork's code must not reach the runners.
    if: >-
      !github.event.pull_request || github.event.pull_request.head.repo.full_name == github.repository
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: ${{ matrix.labels }}
    timeout-minutes: ${{ inputs.timeout-minutes }}
    env:
      GPUMATRIX_JOB: ${{ github.run_id }}-${{ github.run_attempt }}-${{ inputs.name }}-${{ strategy.job-index }}
    steps:
      # The nodes must see the checkout, so they see this too. Inside the checkout, it would count as a change to the source.
      - name: Make a folder that the nodes share
        if: inputs.cluster
        run: |
          folder="$GITHUB_WORKSPACE.gpumatrix"
          rm -rf "$folder"  # a job that was killed may have left its results
          mkdir "$folder"
          echo "SHARED_TEMP=$folder" >> "$GITHUB_ENV"
      - uses: actions/checkout@v6
        with:
          submodules: ${{ inputs.submodules }}
          lfs: ${{ inputs.lfs }}
          persist-credentials: false
      - *fetch
      - *install
      - &timings
        name: Download the timings
        if: needs.plan.outputs.timings
        uses: actions/download-artifact@v8
        with:
          name: ${{ needs.plan.outputs.timings }}
          path: *kept
      - name: Run the sessions
        env:
          ARGUMENTS: ${{ matrix.arguments }}
          OPTIONS: ${{ inputs.options }}
          RETRIES: ${{ inputs.retries }}
        run: >-
          exec env -S "gpumatrix run $ARGUMENTS $OPTIONS" ${RETRIES:+"--retries=$RETRIES"} --device gpu
          --timings "$RUNNER_TEMP/timings/timings.json" --out "${SHARED_TEMP:-$RUNNER_TEMP}/results" 2>&1
      - name: Remove this job's containers
        if: always() && steps.install.outcome == 'success'
        run: exec gpumatrix clean --job "$GPUMATRIX_JOB"
      - name: Upload the results
        if: always()
        uses: actions/upload-artifact@v7
        with:
          name: ${{ inputs.name }}-results-${{ strategy.job-index }}-${{ matrix.name }}-attempt-${{ github.run_attempt }}
          path: ${{ env.SHARED_TEMP || runner.temp }}/results
          include-hidden-files: true
      - name: Remove the shared folder
        if: always() && inputs.cluster
        run: rm -rf "$GITHUB_WORKSPACE.gpumatrix"

  report:
    needs: [plan, run]
    # Also after a cancel or a failed plan, and for a fork: a required check that is skipped counts as passed.
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - name: Require that the sessions were started
        if: needs.plan.result == 'success' && needs.run.result == 'skipped'
        run: |
          echo "::error::No GPU session ran, because code from a fork must not reach the self-hosted runners." \
            "Review it, and push it to a branch of this repository."
          exit 1
      - *fetch
      - *install
      - uses: actions/download-artifact@v8
        with:
          pattern: ${{ inputs.name }}-results-*
          path: results
      - *timings
      - name: Merge the results
        env:
          SESSIONS: ${{ needs.plan.outputs.sessions }}
        run: >-
          exec gpumatrix report results --expect="$SESSIONS" --timings "$RUNNER_TEMP/timings/timings.json"
          --out report 2>&1
      - name: Take the new timings
        id: new-timings
        if: always() && needs.plan.outputs.timings && hashFiles('report/timings.json')
        run: cp report/timings.json "$RUNNER_TEMP/timings/"
      - name: Keep them for the next run
        if: always() && steps.new-timings.outcome == 'success'
        uses: actions/cache/save@v5
        with:
          path: *kept
          key: *key
      - name: Upload the report
        if: always()
        uses: actions/upload-artifact@v7
        with:
          name: ${{ inputs.name }}-report-attempt-${{ github.run_attempt }}
          path: report
      # An earlier attempt's results must not stand in for a job that died before its upload.
      - name: Require that every job succeeded
        if: needs.run.result != 'success'
        run: |
          echo "::error::Every session that reported is green, but a job failed or was cancelled."
          exit 1
