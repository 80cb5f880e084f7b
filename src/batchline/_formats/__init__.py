"""Tar archives, batch files and field codecs."""
