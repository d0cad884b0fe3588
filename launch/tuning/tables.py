"""Reads and writes measured tactics as JSON files. docs/tuning.md describes the format."""

import dataclasses
import itertools
import json
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

from filelock import FileLock

from cute_kernels.specs.gemm.traits import ARCHITECTURES
from cute_kernels.specs.tile import Tile
from launch.arguments.checks import expect_integer
from launch.problem.gpu import Gpu
from launch.problem.shape import AllreduceShape, LayerShape
from launch.problem.tactic import AllreduceTactic, Tactic
from launch.runtime.files import user_folder, write_atomically
from launch.scheduling.tiles import resolve_tile

FORMAT = 1
VARIABLE = "CUTE_MOE_PROFILES"
_PACKAGE = Path(__file__).resolve().parents[1]


class Key(NamedTuple):
    gpu: Gpu
    shape: LayerShape | AllreduceShape


@dataclass(frozen=True)
class Entry:
    """The tactic that won one bucket."""

    tactic: Any  # a `Tactic` for a layer, and an `AllreduceTactic` for an allreduce
    measured: Mapping[str, Any]  # the time, and what it was taken with; lookup ignores it


Tables = dict[Key, dict[int, Entry]]


class TableError(ValueError):
    """A file is not a table that this release can read."""


def _checkout_folder() -> Path | None:
    root = _PACKAGE.parent
    return root / "profiles" if (root / "pyproject.toml").is_file() and (root / "profiles").is_dir() else None


def _chosen_location() -> Path | None:
    chosen = os.environ.get(VARIABLE)
    return Path(chosen).expanduser() if chosen else None


def _user_folder() -> Path | None:
    data = user_folder("XDG_DATA_HOME", "~/.local/share")
    return data / "profiles" if data else None


def locations() -> list[Path]:
    """Returns where tables are read from, the most trusted first."""
    places = [_chosen_location(), _checkout_folder(), _user_folder(), _PACKAGE / "profiles"]
    return list(dict.fromkeys(place for place in places if place))


def _is_writable(path: Path) -> bool:
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    return not os.path.isdir(path) and folder.is_dir() and os.access(folder, os.W_OK)


def destinations(key: Key, out: Path | None) -> list[Path]:
    """Returns where a new table goes. It raises if there is no such place, before any time is spent.

    An installed package does not read a checkout's `profiles/`, so the user's folder gets the table too.
    """
    chosen = out or _chosen_location()
    places = [chosen] if chosen else [place for place in (_checkout_folder(), _user_folder()) if place]
    if not places:
        raise ValueError("this user has no home folder to save the table in: choose a place with --out")
    writable = [place for place in places if _is_writable(path_for(key, place))]
    if not writable:
        raise ValueError(
            f"cannot write the table {path_for(key, places[0])}: choose another place with --out"
        )
    return writable


def _is_file(location: Path) -> bool:
    return location.suffix.lower() == ".json"


def _record(kind: Any, fields: Mapping[str, Any]) -> Any:
    """Returns a part of a table's key. A field that the file lacks takes its default."""
    record = kind(**fields)
    for value, (name, expected) in zip(record, get_type_hints(kind).items(), strict=True):
        if type(value) is not expected:
            raise TypeError(f"{name} is {value!r}, not of type {expected.__name__}")
    return record


def _fields(record: Any) -> dict[str, Any]:
    """Returns a part of a key without the fields at their defaults, so that older releases can read it."""
    defaults = record._field_defaults
    return {
        name: value
        for name, value in record._asdict().items()
        if name not in defaults or value != defaults[name]
    }


def _tactic(key: Key, fields: Mapping[str, Any]) -> Tactic | AllreduceTactic:
    if isinstance(key.shape, AllreduceShape):
        return AllreduceTactic(**fields)
    tiles = {gemm: Tile(**fields[gemm]) for gemm in ["gemm1", "gemm2"]}
    for tile in tiles.values() if key.gpu.arch in ARCHITECTURES else []:
        resolve_tile(key.gpu, tile, key.shape.operands)
    return Tactic(**{**fields, **tiles})


def _parse(document: Any) -> Tables:
    if (version := document["format"]) != FORMAT:
        raise ValueError(f"its format is {version!r}, and this release of cute-moe reads format {FORMAT}")
    tables: Tables = {}
    for table in document["tables"]:
        is_layer = "allreduce" not in table
        shape = (
            _record(LayerShape, table["layer"]) if is_layer else _record(AllreduceShape, table["allreduce"])
        )
        key = Key(_record(Gpu, table["gpu"]), shape)
        buckets = tables.setdefault(key, {})
        for bucket in table["buckets"]:
            expect_integer("tokens", bucket["tokens"], 1)
            buckets[bucket["tokens"]] = Entry(
                _tactic(key, bucket["tactic"]), dict(bucket.get("measured", {}))
            )
    return tables


def read(path: Path) -> Tables:
    try:
        return _parse(json.loads(path.read_bytes()))  # given bytes, `json` accepts a BOM and UTF-16
    except KeyError as error:
        raise TableError(f"{path} is not a usable tactic table: it lacks the field {error}") from error
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise TableError(f"{path} is not a usable tactic table: {error}") from error


def read_all() -> dict[Key, dict[int, tuple[Entry, Path]]]:
    """Returns every bucket in every location, with its file. Of two entries, the more trusted is kept."""
    found: dict[Key, dict[int, tuple[Entry, Path]]] = {}
    for location in locations():
        for path in filter(
            os.path.exists, [location] if _is_file(location) else sorted(location.glob("*.json"))
        ):
            try:
                tables = read(path)
            except TableError as error:
                warnings.warn(f"{error}; it is ignored", stacklevel=1)
                continue
            for key, buckets in tables.items():
                for tokens, entry in buckets.items():
                    found.setdefault(key, {}).setdefault(tokens, (entry, path))
    return found


def _render(tables: Tables) -> str:
    document = {
        "format": FORMAT,
        "tables": [
            {
                "gpu": _fields(key.gpu),
                "layer" if isinstance(key.shape, LayerShape) else "allreduce": _fields(key.shape),
                "buckets": [{"tokens": n, **dataclasses.asdict(buckets[n])} for n in sorted(buckets)],
            }
            for key, buckets in sorted(tables.items(), key=lambda item: repr(item[0]))
        ],
    }
    text = json.dumps(document, indent=2)
    # An innermost object goes on one line, so that a bucket can be read at a glance.
    return re.sub(r"\{\n[^{}\[\]]*\n *\}", lambda match: re.sub(r"\n *", " ", match[0]), text) + "\n"


def path_for(key: Key, location: Path) -> Path:
    """Returns a table's file. `location` is a folder, or a `.json` file that can hold many tables."""
    if _is_file(location):
        return location
    gpu, layer = re.sub(r"[^a-z0-9]+", "-", key.gpu.name.lower()).removeprefix("nvidia-"), key.shape
    if isinstance(layer, AllreduceShape):
        return location / f"{gpu}_allreduce_w{layer.world}_h{layer.hidden}.json"
    experts = (
        layer.experts if layer.local_experts == layer.experts else f"{layer.local_experts}of{layer.experts}"
    )
    slots = f"{layer.top_k}+1" if layer.shared_expert else layer.top_k
    return location / f"{gpu}_{layer.dtype}_e{experts}_k{slots}_h{layer.hidden}_i{layer.intermediate}.json"


def save(key: Key, buckets: Mapping[int, Entry], location: Path) -> Path:
    """Merges the buckets into their file. A file that cannot be read is left, and its neighbour used."""
    first = path_for(key, location)
    first.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(first.with_name(".lock"), timeout=60):
        for attempt in itertools.count(1):
            path = first if attempt == 1 else first.with_stem(f"{first.stem}.{attempt}")
            try:
                tables = read(path) if path.exists() else {}
                break
            except TableError as error:
                warnings.warn(f"{error}; it is left as it is, and the results go beside it", stacklevel=1)
        tables.setdefault(key, {}).update(buckets)
        write_atomically(path, _render(tables).encode())
    return path
