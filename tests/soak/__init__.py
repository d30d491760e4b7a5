"""An hour of kills and pauses, in which every row is checked. `make soak` runs it."""
