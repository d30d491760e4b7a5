"""The `trl-shared` command."""
