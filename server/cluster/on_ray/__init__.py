"""The part of a cluster that needs Ray."""
