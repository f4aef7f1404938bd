"""`python -m cute_fp8`."""

import sys

from cute_fp8.cli import main

if __name__ == "__main__":
    sys.exit(main())
