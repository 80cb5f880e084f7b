"""Indexed sources of samples."""
