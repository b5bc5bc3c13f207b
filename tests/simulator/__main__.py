"""``python -m tests.simulator COMMAND ...`` runs a command on the simulator, even where there is a card."""

import os
import subprocess
import sys
import tempfile

from tests import simulator

if problem := simulator.obstacle() if sys.argv[1:] else __doc__:
    sys.exit(problem)
with tempfile.TemporaryDirectory(prefix="cuda-simulator-") as folder:
    sys.exit(subprocess.run(sys.argv[1:], env=os.environ | simulator.settings(folder)).returncode)
