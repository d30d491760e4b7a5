"""Turns users' data into a ring's columns and back, for any array library. It imports no torch."""
