# Lockstep's own gate, through its own action.
name: gate
on: [push, pull_request]
permissions: { contents: read }

jobs:
  gate:
    strategy:
      fail-fast: false
      matrix: { runner: [ubuntu-24.04, ubuntu-24.04-arm] }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v7
      - uses: ./
        with: { manifest: goldens/gate.toml }
      - uses: actions/upload-artifact@v7
        if: failure()
        with: { name: "lockstep-${{ matrix.runner }}", path: lockstep-reports }
