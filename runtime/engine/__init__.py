"""Continuous batching: schedule, execute, sample, commit."""
