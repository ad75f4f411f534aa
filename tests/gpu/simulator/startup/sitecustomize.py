"""Python runs this at start-up, because `simulate` puts its folder on PYTHONPATH."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

import simulator

simulator.install_on_import()
