"""Writes a checkpoint's files."""

import json

from safetensors.torch import save_file


def write(folder, config, tensors, files=1):
    """Deals the tensors out to so many files, so that each of them holds a part of every expert."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    places = {
        name: f"model-{i % files}.safetensors" if files > 1 else "model.safetensors"
        for i, name in enumerate(tensors)
    }
    for file in set(places.values()):
        save_file(
            {name: t.contiguous() for name, t in tensors.items() if places[name] == file}, folder / file
        )
    if files > 1:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": places})
        )
    return folder
