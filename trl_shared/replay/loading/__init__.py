"""Streams of batches: through DataLoader workers, and onto a device."""
