"""Local and remote bytes, and the disk cache."""
