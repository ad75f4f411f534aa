"""Plot speed against ranks, from one or more results folders: python analysis/scaling.py [RESULTS]..."""

import sys
from pathlib import Path

from largebatch.errors import UserError
from largebatch.report.scaling import write_scaling

if __name__ == "__main__":
    try:
        print(*write_scaling([Path(folder) for folder in sys.argv[1:] or ["results"]]), sep="\n")
    except UserError as error:
        sys.exit(f"error: {error}")
