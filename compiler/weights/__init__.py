"""From a checkpoint's tensors to a bundle's packed weights."""
