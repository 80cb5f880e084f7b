"""Runs tasks ahead and returns their results in order, knowing no sampler or format."""
