"""The GPUs that can be simulated, and those that this process was given."""

import os
from dataclasses import dataclass

CARD_VARIABLE, COUNT_VARIABLE = "SIMULATED_GPU", "SIMULATED_GPU_COUNT"


@dataclass(frozen=True)
class Card:
    model: str
    capability: tuple[int, int]
    multiprocessors: int
    memory_gib: int
    amd: str = ""  # the architecture of an AMD card

    @property
    def name(self):
        """Its first word is how the product knows a simulated run, and keeps what is keyed by name off real GPUs."""
        return f"simulated {self.model}"


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 80),
    "t4": Card("Tesla T4", (7, 5), 40, 15),  # has no bf16, so it trains in fp16
    "mi300x": Card("AMD Instinct MI300X", (9, 4), 304, 192, amd="gfx942"),
}


def chosen():
    return CARDS[os.environ[CARD_VARIABLE]]


def installed():
    return int(os.environ[COUNT_VARIABLE])


def visible():
    """The machine's numbers of the GPUs that CUDA_VISIBLE_DEVICES leaves. Its first invalid entry ends the list."""
    numbers = [str(number) for number in range(installed())]
    found = []
    for entry in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(numbers)).split(","):
        if entry not in numbers:
            break
        found.append(int(entry))
    return found


def uuid(number):
    return f"GPU-simulated-{number}"
