"""Reading a user's run file, and finding the packs that specs name."""

from collections.abc import Container, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from largebatch import catalogue
from largebatch.data.header import Header, header_path, read_header
from largebatch.errors import UserError, nearest, unknown
from largebatch.measures import Score
from largebatch.pins.frozen import FrozenCopy
from largebatch.settings import read_toml
from largebatch.spec import PACK_BY_PATH, PARENT_FIELDS, RunSpec
from largebatch.store import Run, data_fingerprint
from largebatch.task import backbone_link, digest_of

MAX_ANCESTORS = 32
MEASURE_FIELDS = (*PARENT_FIELDS, "measure", "ghost_batch", "train_images", "val_images", "precision")
DEFAULTS_OF_PACK = ("augmentation", "image_size", "mean", "std")
SMALL_IMAGE = 64  # pixels a side; larger images are treated as photographs


@dataclass(frozen=True)
class Request:
    """A spec with the paths that its id leaves out."""

    spec: RunSpec
    pack: Path | None  # None: not at hand
    module_folders: tuple[Path, ...] = ()  # where the user's model is looked for first
    parents: tuple["Request", ...] = ()
    backbone: Path | None = None
    model_files: tuple[str, ...] = ()  # files that the user's model reads, as the run file declares them
    pinned_data: str | None = None  # the fingerprint in its id, where a run's id or a stored table has fixed it
    as_recorded: bool = False  # it means the model that its run recorded, and not the files as they are now
    peers: tuple[Run, ...] = ()  # other runs that must be of the same version of the model, such as its table's
    superseded: str | None = None  # the hash of a run's folder that was trained before a fix changed its results

    @property
    def fingerprint(self) -> str | None:
        """Of the data that it would train on. None while a pack is not at hand."""
        of_parents = [parent.fingerprint for parent in self.parents]
        if self.pack is None or None in of_parents:
            return None
        return data_fingerprint(self.spec, read_header(self.pack).fingerprint, list(filter(None, of_parents)))

    def for_spec(self, spec: RunSpec) -> "Request":
        """The same paths for a variant of the spec."""
        parents = (request.for_spec(parent) for request, parent in zip(self.parents, spec.parents, strict=True))
        return replace(self, spec=spec, parents=tuple(parents))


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


def _require_own_transform(spec: RunSpec, packs: Mapping[str, Path]) -> None:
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


def request_for(spec: RunSpec, packs: Mapping[str, Path], module_folders: tuple[Path, ...] = ()) -> Request:
    _require_own_transform(spec, packs)
    parents = tuple(request_for(parent, packs, module_folders) for parent in spec.parents)
    return Request(spec, packs.get(spec.data), module_folders, parents)


def request_with_paths(
    spec: RunSpec, packs: Mapping[str, Path], folders: tuple[Path, ...], names: Container[str]
) -> Request | None:
    """For a table's spec that gives a pack by its path, or whose parent does. `names` are never paths."""
    located = [request_with_paths(parent, packs, folders, names) for parent in spec.parents]
    is_name = spec.data in packs or spec.data in catalogue.DATA_SETS or spec.data in names
    pack = None if is_name else _locate(spec.data, folders)
    if pack and not header_path(pack).exists() and "/" not in spec.data:
        pack = None
    if not (pack or any(located)):
        return None
    parents = tuple(own or request_for(each, packs, folders) for own, each in zip(located, spec.parents, strict=True))
    changes: dict[str, Any] = dict(zip(PARENT_FIELDS, (parent.spec for parent in parents), strict=False))
    if spec.measure:  # it takes its data and transform from its parent
        changes |= {name: getattr(parents[0].spec, name) for name in ("data", *DEFAULTS_OF_PACK)}
        return replace(parents[0], spec=spec.replace(**changes), parents=parents)
    if pack:
        return Request(
            _with_defaults_of(read_header(pack), spec.replace(data=PACK_BY_PATH, **changes)), pack, folders, parents
        )
    _require_own_transform(spec, packs)
    return Request(spec.replace(**changes), packs.get(spec.data), folders, parents)


def load_run_file(path: Path, packs: Mapping[str, Path], depth: int = 0) -> Request:
    """Paths in the file are relative to it, or else to the working directory."""
    values = read_toml(path)
    folders = tuple(dict.fromkeys([path.resolve().parent, Path.cwd()]))
    parents = []
    for key in filter(values.__contains__, PARENT_FIELDS):
        if not isinstance(values[key], str):
            raise UserError(f'{path}: {key} should be the path of a run file, such as "base.toml"')
        if depth >= MAX_ANCESTORS:
            raise UserError(f"{path}: {key}: the chain of parents loops, or is over {MAX_ANCESTORS} long")
        parents.append(load_run_file(_locate(values[key], folders), packs, depth + 1))
        values[key] = parents[-1].spec
    if "measure" in values:
        return _measure_request(path, values, parents)
    backbone = None
    if isinstance(values.get("backbone"), str):
        if not (backbone := _locate(values["backbone"], folders)).is_file():
            raise UserError(f"{path}: backbone: {backbone} should be a file of weights, such as resnet50.safetensors")
        values["backbone"] = digest_of(backbone)
    declared = values.pop("model_files", [])
    spec = RunSpec.parse(values, path)
    _check_model_files(path, spec, declared, folders)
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
    return Request(spec, pack, folders, tuple(parents), backbone, tuple(declared))


def _check_model_files(path: Path, spec: RunSpec, declared: object, folders: tuple[Path, ...]) -> None:
    if not (isinstance(declared, list) and all(name and isinstance(name, str) for name in declared)):
        raise UserError(f'{path}: model_files should be a list of paths, such as ["start.h5"]')
    if declared and not spec.own_model:
        raise UserError(f"{path}: model_files is for a model of your own, and {spec.model} reads no files")
    for name in declared:
        if not _locate(name, folders).exists():
            raise UserError(f"{path}: model_files: {_locate(name, folders)} does not exist")


def _measure_request(path: Path, values: dict[str, Any], parents: list[Request]) -> Request:
    """A measure takes its model, data and transform from its parent."""
    if "parent" not in values:
        raise UserError(f'{path}: [measure] needs the run to measure above it, such as parent = "base.toml"')
    if others := [key for key in values if key not in MEASURE_FIELDS]:
        raise UserError(f"{path}: beside [measure], {unknown('field', others[0], MEASURE_FIELDS)}")
    if parents[0].spec.measure:
        raise UserError(f"{path}: parent: it is a measure, which leaves no weights; name the run that it measures")
    batch = {"batch": values["ghost_batch"]} if "ghost_batch" in values else {}
    spec = RunSpec.parse(parents[0].spec.measured(Score()).as_given() | values | batch, path)
    return replace(parents[0], spec=spec, parents=tuple(parents))


def load_run_folder(run: Run, packs: Mapping[str, Path]) -> Request:
    """The request that made this run, with the copy of the user's model that it recorded."""
    record = run.record()
    spec = RunSpec.parse(record["spec"], run.path / "spec.json")
    stored_hash = run.id.partition("-")[0]
    if stored_hash not in (spec.hash, *spec.superseded_hashes):
        commit = (run.last_attempt() or {}).get("commit")
        raise UserError(
            f"this version of largebatch would not train run {run.id} the same way; it was made at commit {commit}"
        )
    names = filter(None, map(record.get, PARENT_FIELDS))
    parents = tuple(load_run_folder(Run(run.path.with_name(name)), packs) for name in names)
    pack = packs.get(spec.data) or (run.pack_link.resolve() if run.pack_link.exists() else None)
    copy = FrozenCopy.of_run(run)
    backbone = backbone_link(run).resolve() if backbone_link(run).exists() else None
    superseded = stored_hash if stored_hash != spec.hash else None
    declared, data = tuple(copy.declared), run.data().fingerprint
    return Request(
        spec,
        pack,
        copy.module_folders,
        parents,
        backbone,
        declared,
        data,
        as_recorded=True,
        peers=(run,),
        superseded=superseded,
    )


def _locate(name: str, folders: tuple[Path, ...]) -> Path:
    candidates = [folder / Path(name).expanduser() for folder in folders]
    return next((path for path in candidates if path.exists()), candidates[0]).resolve()


def _with_defaults_of(header: Header, spec: RunSpec) -> RunSpec:
    """Write the defaults that follow a pack into the spec, so that its hash needs no pack."""
    if spec.detects:  # its defaults follow its backbone
        return spec
    side = min(header.size) if header.size else None
    small = side is not None and side <= SMALL_IMAGE
    data = catalogue.DataSet(
        augmentation="none" if small else "resized-crop",
        image_size=side if side and small else 224,
        mean=catalogue.IMAGENET_MEAN if header.channels == 3 else (0.449,),  # ImageNet's, over its channels
        std=catalogue.IMAGENET_STD if header.channels == 3 else (0.226,),
    )
    filled = spec.transform_for(catalogue.DATA_SETS["timit"] if header.features else data)
    return spec.replace(**{name: getattr(filled, name) for name in DEFAULTS_OF_PACK})
