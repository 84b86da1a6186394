"""One file for each backend: its address, its identity, and how its lock is read and released."""
