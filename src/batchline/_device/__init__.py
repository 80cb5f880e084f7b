"""Output kinds, and copies to a device."""
