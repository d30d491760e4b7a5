"""Saves a live buffer, and restores one. docs/format.md describes the files."""
