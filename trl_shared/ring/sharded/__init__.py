"""Several rings, local or remote, used as one."""
