"""Reads what a stock TorchRL buffer or storage saved. It runs no code from the files (G9)."""
