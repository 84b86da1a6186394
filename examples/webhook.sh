#!/bin/sh
# Posts each run that is released or needs attention: tfinit --on-run /path/to/webhook.sh ...
# The body is tfinit's report on that one run. It holds no credentials.
# The address is read from stdin, since a webhook's is a secret and `ps` shows arguments.
printf 'url = "%s"\n' "${WEBHOOK_URL:?}" | curl --config - --silent --show-error --fail \
    --retry 2 --max-time 3 --header 'Content-Type: application/json' \
    --data-binary "@$TFINIT_VERDICT" --output /dev/null
