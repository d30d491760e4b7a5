"""Rows that never change, held once for every process."""
