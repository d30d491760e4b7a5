"""The transport for clients that come and go. It carries frames, and does nothing else."""
