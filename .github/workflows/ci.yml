# This workflow is linted, but has never been run.
name: ci
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    container:
      image: debian:12
      # The tests make namespaces, mounts and containers. podman cannot stack an overlay on another.
      options: --privileged --init
      volumes: [/var/lib/containers]
    steps:
      - run: |
          apt-get update
          apt-get install -y --no-install-recommends ca-certificates git libc6-dev python3-venv
      - uses: actions/checkout@v4
      - run: .ci/run
