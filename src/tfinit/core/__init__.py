"""The rules. They are pure: nothing here reads a clock, a file or a process."""
