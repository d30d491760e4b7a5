"""What `trl-shared peek` finds in a buffer's rows. None of it needs torch."""
