"""A ring in this machine's shared memory."""
