"""A checkpoint's files, in a folder or on the Hugging Face Hub."""

import functools
import os
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from launch.weights.config import CONFIG_FILE, MODELOPT_FILE, json_object

_ONE_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Checkpoint:
    """Tensors by name. A file is downloaded and opened only when one of its tensors is asked for."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._source, self._folder = source, Path(source).expanduser()
        self._opened: dict[str, Any] = {}
        self._hub_name: str | None = None
        if not self._folder.is_dir():
            if self._folder.exists():
                raise NotADirectoryError(f"{source} is a file; pass the folder that holds {CONFIG_FILE}")
            if not (isinstance(source, str) and _HUB_NAME.fullmatch(source)):
                raise FileNotFoundError(f"there is no folder {source}")
            self._hub_name = source
        self.config_path = self._require(CONFIG_FILE)
        self._find(MODELOPT_FILE)  # which is read from beside the config

    def _download(self, hub_name: str, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download  # which takes long to import

        try:
            return Path(hf_hub_download(hub_name, filename))
        except errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"{hub_name} is neither a folder nor a model that you can read on the Hub: {error}"
            ) from error
        except errors.EntryNotFoundError:
            return None

    def _find(self, filename: str) -> Path | None:
        if self._hub_name:
            return self._download(self._hub_name, filename)
        path = self._folder / filename
        return path if path.is_file() else None

    def _missing(self, what: str) -> FileNotFoundError:
        if self._hub_name:
            return FileNotFoundError(f"{self._source} is no folder, and the Hub did not give its {what}")
        return FileNotFoundError(f"{self._source} has no {what}")

    def _require(self, filename: str) -> Path:
        if (path := self._find(filename)) is None:
            raise self._missing(filename)
        return path

    def _open(self, filename: str) -> Any:
        if filename not in self._opened:
            try:
                self._opened[filename] = safe_open(self._require(filename), framework="pt")
            except SafetensorError as error:
                raise ValueError(f"{filename} is cut off, or is not a safetensors file: {error}") from error
        return self._opened[filename]

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """Returns each tensor's file. As in transformers, a single file goes before an index."""
        if self._find(_ONE_FILE):
            return dict.fromkeys(self._open(_ONE_FILE).keys(), _ONE_FILE)
        if (index := self._find(_INDEX_FILE)) is None:
            raise self._missing(f"{_ONE_FILE} or {_INDEX_FILE}")
        files = json_object(index).get("weight_map")
        if not (isinstance(files, dict) and all(isinstance(name, str) for name in files.values())):
            raise ValueError(f"{_INDEX_FILE} has no weight_map from tensors to files")
        return files

    def tensor(self, name: str) -> Tensor:
        """Returns a view of the mapped file, so that only the bytes that are then used are read."""
        try:
            return self._open(self.files[name]).get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"{self.files[name]} does not give {name}: {error}") from error
