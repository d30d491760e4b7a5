"""torch, without tensordict: allocating tensors, its threads, and its private names."""
