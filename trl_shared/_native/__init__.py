"""What Python cannot do: atomics, robust mutexes, futexes and copies without the GIL."""
