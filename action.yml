name: Install tfinit
description: Puts tfinit on the PATH of later steps, and gives it a state directory for this job.
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        home=$RUNNER_TEMP/tfinit
        python3 -m venv "$home/venv"
        "$home/venv/bin/pip" install --quiet -c "$GITHUB_ACTION_PATH/constraints.txt" "$GITHUB_ACTION_PATH"
        # Only tfinit goes on PATH, and not this Python.
        mkdir -p "$home/bin" "$home/state"
        ln -sf "$home/venv/bin/tfinit" "$home/bin/tfinit"
        echo "$home/bin" >> "$GITHUB_PATH"
        [ -n "${TFINIT_STATE_DIR:-}" ] || echo "TFINIT_STATE_DIR=$home/state" >> "$GITHUB_ENV"
