"""Run a command with the simulated GPU as its CUDA driver: `PYTHONPATH=tests python -m simulated_gpu COMMAND...`"""

import subprocess
import sys
import tempfile
from pathlib import Path

from simulated_gpu.library import Library

with tempfile.TemporaryDirectory() as folder:
    library = Library(Path(folder))
    status = subprocess.run(sys.argv[1:], env=library.environment).returncode
    faults = library.faults()
print(*faults, sep="\n", end="\n" * bool(faults), file=sys.stderr)
sys.exit(status or bool(faults))
