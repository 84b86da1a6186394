"""The rules. Pure: nothing here reads a clock, a file or a process."""
