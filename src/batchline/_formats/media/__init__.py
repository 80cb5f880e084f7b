"""Sound and video files. Libraries decode them; this finds exact positions in them, and notices damage."""
