"""Keeps the transforms that join several steps to one writer's steps."""
