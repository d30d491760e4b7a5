"""Reaches a ring on another machine. It imports no torch."""
