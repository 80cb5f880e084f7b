"""From one sample to another: the `transform` argument, and encoded images to pixels."""
