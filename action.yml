name: Install tfinit
description: Puts tfinit on the PATH of later steps, and gives it a state directory for this repository.
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        home=$RUNNER_TEMP/tfinit
        python3 -m venv "$home/venv"
        "$home/venv/bin/pip" install --quiet -c "$GITHUB_ACTION_PATH/constraints.txt" "$GITHUB_ACTION_PATH"
        # Only tfinit goes on PATH, and not this Python.
        mkdir -p "$home/bin"
        ln -sf "$home/venv/bin/tfinit" "$home/bin/tfinit"
        echo "$home/bin" >> "$GITHUB_PATH"
        [ -z "${TFINIT_STATE_DIR:-}" ] || exit 0
        # RUNNER_TEMP is emptied after each job, and the retry has to find this job's records.
        state=${XDG_STATE_HOME:-$HOME/.local/state}/tfinit-actions/$GITHUB_REPOSITORY
        (umask 077 && mkdir -p "$state")
        ln -sfn "$state" "$home/state"
        echo "TFINIT_STATE_DIR=$state" >> "$GITHUB_ENV"
