"""One experiment's race: who takes part, and what they reached."""

import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from experiments import Experiment, device, make_data, our_task, our_trainer
from peers import Peer, Tuning
from race import Contender, Rates

from largebatch.fast_paths import CUDA_GRAPHS, FAST_PATHS, TRITON, FastPath
from largebatch.process import CPU_ENVIRONMENT
from largebatch.profile import usable_cores
from largebatch.train.compute import autocast_type

OURS = "largebatch"  # on a GPU, with every fast path
OUR_VARIANTS = {f"{OURS}, no space-to-depth": (CUDA_GRAPHS, TRITON), f"{OURS}, stock path": ()}
NO_GHOST = "no ghost BN, compiled"  # another experiment, which shows what BN over groups costs the peers
CONTEXT_BYTES = 1 << 30  # that a process takes of a GPU before it computes


class Row:
    def __init__(self, experiment: Experiment, photos: Path | None, folder: Path) -> None:
        self.experiment, self.folder = experiment, folder
        self.data = make_data(experiment, photos, folder)
        capability = torch.cuda.get_device_capability() if device().type == "cuda" else None
        self.autocast = autocast_type(experiment.spec.precision, capability)
        self.images_per_s: dict[str, Rates] = {}

    def contenders(self) -> dict[str, Contender]:
        """The peers come first."""
        spec, cores, chunked_pass = self.experiment.spec, usable_cores(), self.experiment.chunked_pass
        modes = {"eager": None, "compiled": "default"}
        if device().type == "cuda":
            tuned, modes = Tuning(cores - 1, True), modes | {"graphed": "reduce-overhead"}
            peers = {"plain loop": self._peer(Tuning(min(16, cores)))}
            ours = {OURS: self._ours(FAST_PATHS)}
            ours |= {name: replace(self._ours(paths), loads=False) for name, paths in OUR_VARIANTS.items()}
            if spec.groups > 1:
                no_ghost = self._peer(replace(tuned, compile="default"), ghost_batch=chunked_pass)
                ours[NO_GHOST] = replace(no_ghost, loads=False)
        else:
            tuned, ours = Tuning(0, True), {OURS: replace(self._ours(()), environment=CPU_ENVIRONMENT)}
            peers = {
                "plain loop, no worker": self._peer(Tuning(0)),
                "plain loop, one worker": self._peer(Tuning(1)),
                "tuned loop, our heap": replace(
                    self._peer(tuned), environment=CPU_ENVIRONMENT, keeps_freed_memory=True
                ),
            }
        forms = {"accumulating": None} | ({"chunked": chunked_pass} if spec.groups > 1 else {})
        for form, images in forms.items():
            for name, mode in modes.items():
                peers[f"tuned loop, {form}, {name}"] = self._peer(replace(tuned, compile=mode, chunked_pass=images))
        return peers | ours

    def _ours(self, paths: tuple[FastPath, ...]) -> Contender:
        task = our_task(self.experiment.spec, self.data.pack, self.folder / "run", fast_paths=paths)
        return Contender(partial(our_trainer, task), gpu_bytes=self._bytes_for(self.experiment.chunked_pass))

    def _peer(self, tuning: Tuning, **changes: int) -> Contender:
        spec = self.experiment.spec.replace(**changes)
        gpu_bytes = self._bytes_for(tuning.chunked_pass or spec.group)
        return Contender(partial(Peer, spec, self.data.for_peers, device(), self.autocast, tuning), gpu_bytes=gpu_bytes)

    def _bytes_for(self, images: int) -> int:
        spec = self.experiment.spec
        footprint = spec.network.footprint(spec.transform.image_size)
        return CONTEXT_BYTES + footprint.bytes_needed(images, (self.autocast or torch.float32).itemsize)

    def add(self, name: str, steps_per_s: Rates) -> None:
        batch = self.experiment.spec.batch
        self.images_per_s[name] = {
            source: [round(batch * rate, 2) for rate in rounds] for source, rounds in steps_per_s.items()
        }

    def line(self, name: str) -> str:
        cells = [
            f"{source} {statistics.median(rounds):,.2f} images/s ({min(rounds):,.2f} to {max(rounds):,.2f})"
            if rounds
            else f"{source} not measured"
            for source, rounds in self.images_per_s[name].items()
        ]
        return f"  {name:40}{', '.join(cells) if any(self.images_per_s[name].values()) else 'failed'}"

    def figures(self) -> dict[str, Any]:
        spec, number_type = self.experiment.spec, str(self.autocast or torch.float32).removeprefix("torch.")
        title = f"{self.experiment.title}: batch {spec.batch}, BN over {spec.group}, {number_type}"
        lines = [f"{title}; {self.data.description}", *map(self.line, self.images_per_s)]
        for source, ours in self.images_per_s.get(OURS, {}).items():
            for kind in ("plain", "tuned"):
                timed = [rates[source] for name, rates in self.images_per_s.items() if name.startswith(kind)]
                if ours and any(timed):
                    ratio = statistics.median(ours) / max(map(statistics.median, filter(None, timed)))
                    doubt = "" if all(timed) else ", but one failed that might be faster"
                    lines.append(f"  {source}: {OURS} is {ratio:.2f}x the best {kind} loop timed{doubt}")
        return {"lines": lines, "images_per_s": self.images_per_s}
