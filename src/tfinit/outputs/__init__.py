"""What leaves the process: the report, the hook and messages."""
