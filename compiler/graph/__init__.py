"""From a model to a Relax module of kernel calls."""
