"""`python -m burstwire` is the `burstwire` command."""

import sys

from burstwire.cli import main

if __name__ == "__main__":
    sys.exit(main())
