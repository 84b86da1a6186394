"""Runs: what an engine was asked to do, what was seen of it, and its record on disk."""
