"""What the adapter relies on in TorchRL, and the parts that it refuses."""
