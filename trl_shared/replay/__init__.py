"""The TorchRL classes: tensors and TensorDicts on top of a ring."""
