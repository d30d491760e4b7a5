"""A store's rows as tensors and TensorDicts. It imports no TorchRL."""
