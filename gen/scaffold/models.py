"""`kernfit init --model`: entries for a model, from its `config.json`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernfit.config import appending
from kernfit.config.entries import Entry
from kernfit.config.naming import free_title, own_words
from kernfit.config.spelling import SHORT_DTYPES, choice
from kernfit.config.variants import Variant
from kernfit.console import warn
from kernfit.errors import UserError, at, quoted
from kernfit.family.reading import read_json
from kernfit.files import editing
from kernfit.spec import Value
from kernfit.templates._declarations import model_configs, model_entries
from kernfit.templates._declarations.deployments import ENGINES, Deployment
from kernfit.templates._models.architectures import ARCHITECTURES

FILE = "config.json"
DTYPES = ("bfloat16", "float16", "float32")


def deployment_in(engine: str, ranks: int) -> Deployment:
    with at("--engine"):
        return Deployment(str(choice(engine, list(ENGINES))), ranks)


def add_model(
    path: Path,
    model: str,
    dtype: str | None,
    deployment: Deployment | None,
    revision: str | None = None,
    like: str | None = None,
    drafts: bool = False,
) -> tuple[int, int]:
    """Add what the config lacks, starting one if need be. Counts those, and all."""
    caller = deployment or model_entries
    with at("--dtype"):
        chosen = [choice(dtype, DTYPES)] if dtype else []
    with at("--like"):
        like = like and str(choice(like, list(ARCHITECTURES)))
    file = _find(model, revision)
    values = _load(file)
    with at(str(file) if os.path.exists(os.path.expanduser(model)) else model):
        layer, stated = model_configs.read(values, like)
        name = like or model_configs.model_type(values)
        if deployment:
            deployment.check(name)
        if deployment and not chosen and len(set(map(str, stated.values()))) > 1:
            raise UserError(
                f"{' and '.join(stated)} differ; --dtype says what the engine runs it in"
            )
        chosen = chosen or _dtypes(stated)
    wanted = [it for each in chosen for it in caller.entries(layer, each)]
    if not (drafts or deployment):
        wanted = [it for it in wanted if caller.purpose(it[1]) != "verify"]
    path.parent.mkdir(parents=True, exist_ok=True)
    with editing(path):
        config = appending.current_config(path)
        sources = {it.name: it for it in config.sources}
        held = {(it.source, it.key) for it in config.select()}
        named = config.select()
        new = []
        for family, keys, comment in wanted:
            table = {tuple(key.split(".")): it for key, it in keys.items()}
            where = f"{model}: [[{family}]]"
            variants = Entry(sources[family], appending.nested(table), where).variants()
            if not {(it.source, it.key) for it in variants} <= held:
                words = (
                    [SHORT_DTYPES[keys["dtype"]]]
                    if chosen[1:] and "dtype" in keys
                    else []
                )
                stem = "_".join([name, *words, caller.purpose(keys)])
                title = _title(stem, variants[0], named)
                named.append(replace(variants[0], name=title))
                new.append((family, {("name",): title} | table, comment))
        if new:
            appending.append(path, new)
    return len(new), len(wanted)


def _title(stem: str, variant: Variant, others: Sequence[Variant]) -> str:
    """Where the family has that name already, with the words that differ."""
    kin = [it for it in others if it.source.folder == variant.source.folder]
    namesakes = [it for it in kin if it.name == stem][:1]
    words = own_words([variant, *namesakes])[0]
    return free_title(stem, words, {it.name for it in kin})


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


def _find(model: str, revision: str | None) -> Path:
    local = Path(os.path.expanduser(model))
    if local.exists():
        if revision is not None:
            raise UserError(
                f"--revision is given, and {quoted(model)} is here; "
                "expected a name on Hugging Face"
            )
        return local / FILE if local.is_dir() else local
    missing = f"{quoted(model)} is no folder here"
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UserError(
            f"{missing}; to look it up on Hugging Face, run `pip install huggingface_hub`"
        ) from None
    try:
        return Path(hf_hub_download(model, FILE, revision=revision))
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
