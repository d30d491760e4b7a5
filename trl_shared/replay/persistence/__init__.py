"""What checkpoints need of the adapter: its methods, and the state of its TorchRL parts."""
