"""Samplers that are right across processes: by priority, by slice, or both."""
