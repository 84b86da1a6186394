"""Reading what tfinit prints about a repair."""

import json
import re
import shlex


def repair_command(output):
    """The words of the last such command that it advises."""
    commands = re.findall(r"`(tfinit recover [^`]*--repair [^`]*)`", output)
    assert commands, output
    return shlex.split(commands[-1])


def logged(output, code):
    """Of a log in JSON."""
    lines = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    return [line for line in lines if line["code"] == code]


def questions(output):
    return sorted({line["address"] for line in logged(output, "repair_question")})
