"""``python -m topi``."""

import sys

from topi.cli import main

sys.exit(main())
