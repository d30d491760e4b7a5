"""The interface to a buffer's rows, as plain memory, and what its implementations share."""
