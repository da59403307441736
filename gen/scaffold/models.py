"""`kernfit init --model`: entries for a model, from its `config.json`."""

import json
import os
from pathlib import Path
from typing import Any

from kernfit.config import appending
from kernfit.config.entries import Entry
from kernfit.config.spelling import choice
from kernfit.errors import UserError, at, quoted
from kernfit.files import editing
from kernfit.templates._declarations import model_configs, model_entries

FILE = "config.json"
DTYPES = ("bfloat16", "float16", "float32")


def add_model(path: Path, model: str, dtype: str | None) -> tuple[int, int]:
    """Add what the config lacks, starting one if need be. Counts those, and all."""
    with at("--dtype"):
        chosen: object = dtype and choice(dtype, DTYPES)
    file = _find(model)
    with at(str(file) if os.path.exists(os.path.expanduser(model)) else model):
        layer, stated = model_configs.read(_load(file))
        with at("dtype"):
            chosen = chosen or stated and choice(stated, DTYPES)
    wanted = model_entries.entries(layer, chosen)
    path.parent.mkdir(parents=True, exist_ok=True)
    with editing(path):
        config = appending.current_config(path)
        sources = {it.name: it for it in config.sources}
        held = {it.label for it in config.select()}
        new = []
        for family, keys, comment in wanted:
            table = {tuple(key.split(".")): it for key, it in keys.items()}
            where = f"{model}: [[{family}]]"
            entry = Entry(sources[family], appending.nested(table), where)
            if not {it.label for it in entry.variants()} <= held:
                new.append((family, table, comment))
        if new:
            appending.append(path, new)
    return len(new), len(wanted)


def _find(model: str) -> Path:
    local = Path(os.path.expanduser(model))
    if local.exists():
        return local / FILE if local.is_dir() else local
    missing = f"{quoted(model)} is no folder here"
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UserError(
            f"{missing}; to look it up on Hugging Face, run `pip install huggingface_hub`"
        ) from None
    try:
        return Path(hf_hub_download(model, FILE))
    except Exception as problem:  # of whichever HTTP client the hub uses
        cause = " ".join(str(problem).split())
        raise UserError(
            f"{missing}, and Hugging Face gave no {FILE}: {cause}"
        ) from None


def _load(file: Path) -> dict[str, Any]:
    try:
        values = json.loads(file.read_bytes())
    except OSError as problem:
        raise UserError(str(problem.strerror)) from None
    except ValueError as problem:
        raise UserError(f"not valid JSON: {problem}") from None
    if not isinstance(values, dict):
        raise UserError(f"holds {quoted(values)}; expected an object")
    return values
