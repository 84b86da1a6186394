name: apply
on:
  push:
    branches: [main]
concurrency: apply
jobs:
  apply:
    runs-on: ubuntu-latest
    container:
      image: registry.example.com/tfinit-runner:0.2.0 # built from Dockerfile.runner
      options: --user root # the checkout needs that
    env:
      TFINIT_STATE_DIR: /tmp/tfinit
      TFINIT_FINISH: 90s # for operations in flight
    defaults:
      run:
        # GitHub ends a cancelled job after five minutes.
        shell: tfinit --grace 3m -- sh -e {0}
    steps:
      - uses: actions/checkout@v4
      - run: terraform init -input=false
      - run: terraform apply -input=false -auto-approve
      # A cancel ends only `docker exec`. The apply goes on in the container until prestop stops it.
      - if: always()
        shell: sh -e {0}
        run: |
          tfinit prestop
          tfinit recover --grace 1m
      # A state that could not be uploaded. It holds secrets, and all who can read the repository
      # can download it.
      - if: always() && github.event.repository.private
        uses: actions/upload-artifact@v4
        with:
          name: rescued-state
          path: /tmp/tfinit/rescued
          if-no-files-found: ignore
          retention-days: 3
