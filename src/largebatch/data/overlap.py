"""Validation images that are training images too, found by their stored bytes."""

from collections.abc import Callable

from largebatch.errors import UserError


class Overlap:
    """It is shown the training split first."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self.note = note
        self._training: set[int] = set()
        self._shared = self._validation = 0

    def add(self, split: str, stored: memoryview) -> None:
        digest = hash(bytes(stored))  # 64 bits, and quicker than a cryptographic one
        if split == "train":
            self._training.add(digest)
        else:
            self._validation += 1
            self._shared += digest in self._training

    def check(self) -> None:
        """Real data sets share a few."""
        count = f"{self._shared:,} of the {self._validation:,} validation images are also training images"
        if 2 * self._shared > self._validation:
            raise UserError(
                f"{count}, so a score on them would not measure generalisation. Hold the validation images out of "
                "training. For `evaluate`, a SOURCE that holds only val/ is enough."
            )
        if self._shared:
            self.note(count)
