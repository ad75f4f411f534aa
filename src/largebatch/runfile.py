"""Reading a user's run file, and finding the packs that specs name."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from largebatch import catalogue
from largebatch.data.header import Header, read_header
from largebatch.errors import UserError, nearest
from largebatch.settings import read_toml
from largebatch.spec import PACK_BY_PATH, RunSpec
from largebatch.store import Run

MAX_ANCESTORS = 32
SMALL_IMAGE = 64  # pixels a side; larger images are treated as photographs


@dataclass(frozen=True)
class Request:
    """A spec with the paths that its id leaves out."""

    spec: RunSpec
    pack: Path | None  # None: not at hand
    module_folders: tuple[Path, ...] = ()  # where the user's model is looked for first
    parent: "Request | None" = None


def known_packs(named: Mapping[str, Path]) -> dict[str, Path]:
    embedded = {name: data.embedded for name, data in catalogue.DATA_SETS.items() if data.embedded}
    return {**embedded, **named}


def missing_data(name: str, packs: Mapping[str, Path]) -> str:
    if name not in (*catalogue.DATA_SETS, PACK_BY_PATH) and (
        meant := nearest(name, [*packs, *catalogue.DATA_SETS], 0.6)
    ):
        return f"data: {name!r} is no known name or pack; did you mean {meant!r}?"
    return (
        f"data: no pack is known for {name!r}. Make one with `largebatch prepare SOURCE PACK`, then pass "
        f"--data {name}=PACK (make: DATA={name}=PACK) or list it under [data] in the cluster profile."
    )


def request_for(spec: RunSpec, packs: Mapping[str, Path], module_folders: tuple[Path, ...] = ()) -> Request:
    if spec.data in packs and spec.data not in catalogue.DATA_SETS:
        # A table's ids must not need the pack, so its specs cannot take their defaults from it.
        meant, assumed = (
            asdict(_with_defaults_of(read_header(packs[spec.data]), spec).transform),
            asdict(spec.transform),
        )
        if settings := [f"{name}={value!r}" for name, value in meant.items() if value != assumed[name]]:
            raise UserError(
                f"data: {spec.data!r} is no set of colour photographs, so a table's specs must give its transform. "
                f"A run file would get {', '.join(settings)}."
            )
    parent = request_for(spec.parent, packs, module_folders) if spec.parent else None
    return Request(spec, packs.get(spec.data), module_folders, parent)


def load_run_file(path: Path, packs: Mapping[str, Path], depth: int = 0) -> Request:
    """Paths in the file are relative to it, or else to the working directory."""
    values = read_toml(path)
    folders = tuple(dict.fromkeys([path.resolve().parent, Path.cwd()]))
    parent = None
    if isinstance(values.get("parent"), str):
        if depth >= MAX_ANCESTORS:
            raise UserError(f"{path}: parent: the chain of parents loops, or is over {MAX_ANCESTORS} long")
        parent = load_run_file(_locate(values["parent"], folders), packs, depth + 1)
        values["parent"] = parent.spec
    elif "parent" in values:
        raise UserError(f'{path}: parent should be the path of a run file, such as "base.toml"')
    spec = RunSpec.parse(values, path)
    if spec.data in packs:
        pack = packs[spec.data]
    elif (pack := _locate(spec.data, folders)).exists():
        spec = spec.replace(data=PACK_BY_PATH)
    elif "/" in spec.data:
        raise UserError(f"{path}: data: {pack} does not exist")
    else:
        raise UserError(f"{path}: {missing_data(spec.data, packs)}")
    if spec.data not in catalogue.DATA_SETS:
        spec = _with_defaults_of(read_header(pack), spec)
    return Request(spec, pack, folders, parent)


def load_run_folder(run: Run, packs: Mapping[str, Path]) -> Request:
    """The request that made this run, with the copy of the user's model that it recorded."""
    record = run.record()
    spec = RunSpec.parse(record["spec"], run.path / "spec.json")
    if spec.hash != run.id.partition("-")[0]:
        commit = (run.last_attempt() or {}).get("commit")
        raise UserError(
            f"this version of largebatch would not train run {run.id} the same way; it was made at commit {commit}"
        )
    parent = load_run_folder(Run(run.path.with_name(record["parent"])), packs) if spec.parent else None
    pack = packs.get(spec.data) or (run.pack_link.resolve() if run.pack_link.exists() else None)
    folder = run.frozen_model if run.frozen_model.exists() else run.recorded_model
    return Request(spec, pack, (folder,), parent)


def _locate(name: str, folders: tuple[Path, ...]) -> Path:
    candidates = [folder / Path(name).expanduser() for folder in folders]
    return next((path for path in candidates if path.exists()), candidates[0]).resolve()


def _with_defaults_of(header: Header, spec: RunSpec) -> RunSpec:
    """Write the defaults that follow a pack into the spec, so that its hash needs no pack."""
    side = min(header.size) if header.size else None
    small = side is not None and side <= SMALL_IMAGE
    data = catalogue.DataSet(
        augmentation="none" if small else "resized-crop",
        image_size=side if side and small else 224,
        mean=catalogue.IMAGENET_MEAN if header.channels == 3 else (0.449,),  # ImageNet's, over its channels
        std=catalogue.IMAGENET_STD if header.channels == 3 else (0.226,),
    )
    filled = spec.transform_for(data)
    return spec.replace(
        augmentation=filled.augmentation, image_size=filled.image_size, mean=filled.mean, std=filled.std
    )
