"""Which files a folder holds. A model may depend on that, and on a file's absence, without opening anything."""

import glob
import os
import re
from pathlib import Path, PurePath
from typing import NamedTuple, Self

from largebatch.store import Run, digest


class Listing(NamedTuple):
    """What matches a pattern in a folder. A test for one path is a pattern without wildcards."""

    folder: Path
    pattern: str

    @classmethod
    def of_path(cls, path: Path) -> Self:
        return cls(path.parent, glob.escape(path.name))

    @classmethod
    def of_pattern(cls, folder: Path, pattern: str) -> Self:
        """The pattern's plain start goes to the folder."""
        parts = PurePath(pattern).parts
        plain = next((index for index, part in enumerate(parts) if re.search(r"[*?[]", part)), max(0, len(parts) - 1))
        return cls(Path(os.path.normpath(folder.joinpath(*parts[:plain]))), "/".join(parts[plain:]))

    def names(self) -> list[str]:
        found = glob.glob(self.pattern, root_dir=self.folder, recursive=True)  # noqa: PTH207 (it skips hidden files)
        return sorted(name for name in found if "__pycache__" not in name)

    def digest(self, run: Run) -> str:
        """What largebatch itself writes is left out."""
        results = run.path.parents[1]
        written = results / "runs" if self.folder.is_relative_to(results) else results
        return digest([name for name in self.names() if not (self.folder / name).is_relative_to(written)])
