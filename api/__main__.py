"""Runs the command line as ``python -m tilewright``."""

import sys

from .cli import main

sys.exit(main())
