"""Samplers, and the dealing of positions to ranks and steps. No I/O."""
