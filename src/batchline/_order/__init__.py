"""Samplers, and the partition of positions over ranks and steps. No I/O."""
