"""`python -m batchline`."""

import sys

from batchline._cli import main

if __name__ == "__main__":
    sys.exit(main())
