"""The demo, the benchmark and the fault campaign. They share tests/lab with the tests."""
