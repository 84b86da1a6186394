"""Real engines, backends and PID namespaces for the tests, demo, benchmark and fault campaign."""
