"""Runs TorchRL's own scripts and tests on SharedStorage. See `make upstream`."""
