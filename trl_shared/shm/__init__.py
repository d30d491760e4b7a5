"""Folders in shared memory: who may open them, how long they live, and whether they fit."""
