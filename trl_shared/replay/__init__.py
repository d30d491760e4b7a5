"""The TorchRL adapter, and the only layer that imports TorchRL."""
