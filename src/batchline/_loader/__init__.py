"""Arguments, epochs and state: ties the layers below together."""
