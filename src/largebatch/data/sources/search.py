"""Finding a data set inside the folders and archives that downloads wrap it in."""

from collections.abc import Callable

from largebatch.data.sources.source import some
from largebatch.data.sources.tree import Folder, is_archive
from largebatch.errors import UserError

MAX_DEPTH = 5
MAX_BRANCHES = 16  # a folder with more subfolders holds classes, and wraps nothing
NOT_IMAGES = {"annotations", "imagesets"}  # Kaggle's ImageNet has train/ and val/ there too

Trail = list[Folder]  # a folder, and then those around it, up to the source


def search(root: Folder, holds_data: Callable[[Folder], object]) -> Trail | None:
    """The shallowest folder that holds data, which must be the only one at its depth."""
    # Archives are slow to open, and often lie beside their unpacked form.
    return _search(root, holds_data, in_archives=False) or _search(root, holds_data, in_archives=True)


def _search(root: Folder, holds_data: Callable[[Folder], object], in_archives: bool) -> Trail | None:
    level = [[root]]
    for _ in range(MAX_DEPTH):
        found = [trail for trail in level if holds_data(trail[0])]
        if len(found) > 1:
            raise UserError(f"there are several data sets; name one: {some([trail[0].name for trail in found])}")
        if found:
            return found[0]
        level = [
            [folder, *trail]
            for trail in level
            if len(trail[0].folders) <= MAX_BRANCHES
            for name, folder in trail[0].folders.items()
            if name.lower() not in NOT_IMAGES and (in_archives or not is_archive(folder))
        ]
    return None
