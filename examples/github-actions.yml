name: apply
on:
  push:
    branches: [main]
concurrency: apply
jobs:
  apply:
    runs-on: ubuntu-latest
    defaults:
      run:
        # A cancel kills this tfinit after 10 s, but not the engine. With no --grace, a slow
        # engine goes on saving, and the last step waits for it.
        shell: tfinit -- bash -eo pipefail {0}
    steps:
      - uses: actions/checkout@v4
      - uses: hashicorp/setup-terraform@v3
        with:
          terraform_wrapper: false
      - uses: OWNER/tfinit@v0.2.0 # the repository that you take tfinit from
      - run: terraform init -input=false
      - run: terraform apply -input=false -auto-approve
      - if: always()
        shell: bash
        run: tfinit recover --grace 4m
      # A state that could not be uploaded. It holds secrets, and all who can read the repository
      # can download it.
      - if: always() && github.event.repository.private
        uses: actions/upload-artifact@v4
        with:
          name: rescued-state
          path: ${{ runner.temp }}/tfinit/state/rescued
          if-no-files-found: ignore
          retention-days: 3
