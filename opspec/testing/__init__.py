"""Strategies, the fuzzer and the pytest plugin."""
