#!/usr/bin/env python3
"""A hook that walks the report: tfinit --hook /path/to/hook.py ...

Replace `notify` with a call to your pager or chat. To release a lock on a backend that tfinit does
not know, make sure of its owner first: `unknown` means that it may be somebody else's.
"""

import json
import os


def notify(text: str) -> None:
    print(text)


with open(os.environ["TFINIT_VERDICT"]) as file:
    report = json.load(file)

for run in report["runs"]:
    where = f"ATTENTION {run['state_address'] or run['directory']}"
    if run["lock"] in ("kept", "unknown"):
        notify(f"{where}: lock {run['lock']}: {run['why']}. By hand: {run['portable_command']}")
    if run["state"] != "saved":
        notify(f"{where}: state {run['state']}. {run['restore_command'] or ''}")
