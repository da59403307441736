"""`kernfit init --model`: entries for a model, from its `config.json`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernfit.config import appending
from kernfit.config.entries import Entry
from kernfit.config.spelling import choice
from kernfit.console import warn
from kernfit.errors import UserError, at, quoted
from kernfit.family.reading import read_json
from kernfit.files import editing
from kernfit.spec import Value
from kernfit.templates._declarations import model_configs, model_entries

FILE = "config.json"
DTYPES = ("bfloat16", "float16", "float32")


def add_model(path: Path, model: str, dtype: str | None) -> tuple[int, int]:
    """Add what the config lacks, starting one if need be. Counts those, and all."""
    with at("--dtype"):
        chosen = [choice(dtype, DTYPES)] if dtype else []
    file = _find(model)
    values = _load(file)
    with at(str(file) if os.path.exists(os.path.expanduser(model)) else model):
        layer, stated = model_configs.read(values)
        chosen = chosen or _dtypes(stated)
    wanted = [it for each in chosen for it in model_entries.entries(layer, each)]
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


def _dtypes(stated: Mapping[str, object]) -> list[Value]:
    """Each that transformers may load the model in. None stands for any."""
    found: dict[Value, str] = {}
    for key, value in stated.items():
        try:
            found.setdefault(choice(value, DTYPES), key)
        except UserError:
            raise UserError(
                f"{key} is {quoted(value)}; expected {', '.join(DTYPES)} or auto. "
                "--dtype says what the model runs in instead"
            ) from None
    if len(found) > 1:
        (inner, text_key), (outer, key) = found.items()
        warn(
            f"AutoModelForCausalLM loads this model in {inner}, its {text_key}, and the "
            f"multimodal classes in {outer}, its {key}. Both get entries; --dtype picks one"
        )
    return list(found) or [None]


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
        values = read_json(file)
    except OSError as problem:
        raise UserError(f"{file}: {problem.strerror}") from None
    if not isinstance(values, dict):
        raise UserError(f"{file}: holds {quoted(values)}; expected an object")
    return values
