"""`python -m powerinfer2`."""

import sys

from .cli import main

sys.exit(main())
