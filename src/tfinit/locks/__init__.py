"""Locks: reading them, judging whose they are, and releasing ours."""
