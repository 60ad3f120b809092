"""The entry point of `python -m tools.realnode`."""

import sys

from . import options, outside
from .failure import exit_status

if __name__ == "__main__":
    sys.exit(exit_status(lambda: outside.main(options.parse())))
