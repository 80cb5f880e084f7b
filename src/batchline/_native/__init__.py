"""Small C++ functions that release the GIL. Each module is built from the folder of its name in `native/`."""
