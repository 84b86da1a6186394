name: apply
on:
  push:
    branches: [main]
concurrency: apply
jobs:
  apply:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: hashicorp/setup-terraform@v3
        with:
          terraform_wrapper: false
      # TFINIT_SOURCE is a repository variable: the git+https URL of tfinit, or a wheel's.
      - run: |
          pipx install "$TFINIT_SOURCE"
          echo "TFINIT_STATE_DIR=$RUNNER_TEMP/tfinit" >> "$GITHUB_ENV"
        env:
          TFINIT_SOURCE: ${{ vars.TFINIT_SOURCE }}
      - run: terraform init -input=false
      # A cancel signals only the step's own pid, hence exec. It kills that pid 10 s later, but
      # not the engine; with no --grace a slow engine goes on saving, and the next step waits.
      - run: exec tfinit terraform apply -input=false -auto-approve
      - if: always()
        run: tfinit recover --grace 4m
