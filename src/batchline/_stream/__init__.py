"""Data with no index."""
