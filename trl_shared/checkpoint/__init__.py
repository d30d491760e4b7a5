"""Saves a live buffer's rows, and restores them. docs/format.md describes the files."""
