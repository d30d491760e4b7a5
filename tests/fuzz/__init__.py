"""Fuzzers for atheris. `make fuzz` runs them; pytest does not."""
