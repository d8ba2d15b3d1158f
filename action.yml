name: Lockstep gate
description: Runs a manifest of cases, and names where an inference engine goes numerically wrong.
branding: { icon: crosshair, color: blue }

inputs:
  manifest:
    description: The TOML file of cases.
    default: gate.toml
  shard:
    description: Run only part I of N of the cases, such as 2/4.
    default: ""
  reports:
    description: The folder for gate.json, gate.xml and gate.html.
    default: lockstep-reports
  program:
    description: A lockstep program to use. By default the action builds its own, and caches it.
    default: ""

outputs:
  verdict:
    description: pass, diverged or error.
    value: ${{ steps.gate.outputs.verdict }}

runs:
  using: composite
  # Inputs reach the scripts as variables, so that their text is never run.
  steps:
    - id: prepare
      if: inputs.program == ''
      shell: bash
      run: |
        cd "$GITHUB_ACTION_PATH"
        scripts/install-packages
        sources=$(find CMakeLists.txt base cmake cuda engine harness model python reference reports -type f -exec cksum {} + | sort | cksum)
        echo "key=lockstep-$RUNNER_OS-$RUNNER_ARCH-${ImageOS:-}-${ImageVersion:-}-${sources%% *}" >>"$GITHUB_OUTPUT"

    - id: cache
      if: inputs.program == ''
      uses: actions/cache/restore@v5
      with:
        key: ${{ steps.prepare.outputs.key }}
        path: ${{ runner.temp }}/lockstep-build/lockstep

    - id: build
      if: inputs.program == '' && steps.cache.outputs.cache-hit != 'true'
      shell: bash
      run: |
        cmake -S "$GITHUB_ACTION_PATH" -B "$RUNNER_TEMP/lockstep-build" -G Ninja -DLOCKSTEP_TESTS=OFF
        cmake --build "$RUNNER_TEMP/lockstep-build" --parallel "$(nproc)" --target lockstep

    # It is saved now, because a cache is not saved after a failed job.
    - if: steps.build.outcome == 'success'
      uses: actions/cache/save@v5
      with:
        key: ${{ steps.prepare.outputs.key }}
        path: ${{ runner.temp }}/lockstep-build/lockstep

    - id: gate
      shell: bash
      env:
        MANIFEST: ${{ inputs.manifest }}
        PROGRAM: ${{ inputs.program }}
        REPORTS: ${{ inputs.reports }}
        SHARD: ${{ inputs.shard }}
      run: |
        mkdir -p -- "$REPORTS"
        status=0
        "${PROGRAM:-$RUNNER_TEMP/lockstep-build/lockstep}" gate ${SHARD:+--shard "$SHARD"} \
          --markdown "$GITHUB_STEP_SUMMARY" --json "$REPORTS/gate.json" --junit "$REPORTS/gate.xml" \
          --html "$REPORTS/gate.html" -- "$MANIFEST" || status=$?
        verdicts=(pass diverged)
        echo "verdict=${verdicts[status]:-error}" >>"$GITHUB_OUTPUT"
        exit "$status"
