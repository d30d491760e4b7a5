"""What a shared buffer does. Its functions take the user's buffer, whose overrides they call."""
