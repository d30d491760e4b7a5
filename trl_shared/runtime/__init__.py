"""What any layer needs of its process: deadlines, threads, and hooks for forks and exits."""
