"""The layers that families share. Each takes the prefix of its tensors' names in a checkpoint."""
