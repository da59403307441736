"""What the plug-in takes from SGLang is there, and as it assumes. Each failure names the thing."""

import ast
import importlib.metadata
import inspect
from pathlib import Path
from pkgutil import resolve_name

import pytest
import without_gpu  # noqa: F401
from deployment import deploy
from tiny_configs import CONFIGS

from kernfit.templates._engines.sglang import backend, layers, plugin
from kernfit.templates._engines.sglang import private_sglang as sglang

SOURCES = sorted(Path(plugin.__file__).parent.glob("*.py"))
OVERRIDDEN = [
    (backend.RecurrentBackend, "init_forward_metadata"),
    (backend.RecurrentBackend, "forward"),
    (backend.HybridBackend, "update_mamba_state_after_mtp_verify"),
]


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_this_is_the_release_that_the_plug_in_is_for():
    assert importlib.metadata.version("sglang") == plugin.RELEASE


@pytest.mark.parametrize("name", sglang.MODELS)
def test_each_model_is_there_and_has_a_test(name):
    model = resolve_name(name)
    assert sglang.name_of(model) == name
    assert [model.__name__] in [it["architectures"] for it in CONFIGS.values()]


@pytest.mark.parametrize("name", [sglang.QWEN3_5, sglang.QWEN3_NEXT, sglang.KIMI])
def test_our_forward_takes_the_layers_arguments(name):
    ours, stock = layers.MIXERS[name].forward, resolve_name(name).forward
    assert parameters(ours) == parameters(stock)


@pytest.mark.parametrize("ours, method", OVERRIDDEN)
def test_our_backends_override_what_is_there(ours, method):
    assert parameters(vars(ours)[method]) == parameters(getattr(ours.__base__, method))


@pytest.mark.parametrize("ours", [backend.RecurrentBackend, backend.HybridBackend])
def test_our_backends_override_nothing_else(ours):
    shared = {it for it in vars(ours) if hasattr(ours.__base__, it) and it[:2] != "__"}
    expected = {method for it, method in OVERRIDDEN if it is ours}
    assert shared - {"_abc_impl"} == expected


def test_each_option_is_where_we_look():
    def script(rank):
        rank.report.notes["missing"] = missing = []
        for name in sglang.OPTIONS:
            try:
                sglang.option(name)
            except AttributeError:
                missing.append(name)

    assert deploy("qwen3_5", script, kernels="")[0].notes == {"missing": []}


@pytest.mark.parametrize(
    "source",
    [it for it in SOURCES if it.stem != "private_sglang"],
    ids=lambda it: it.stem,
)
def test_no_other_module_imports_sglang_or_reads_its_private_names(source):
    for node in ast.walk(ast.parse(source.read_text())):
        match node:
            case ast.Import(names):
                assert not any(it.name.startswith("sglang") for it in names)
            case ast.ImportFrom(module, _, 0):
                assert not module.startswith("sglang")
            case ast.Attribute(owner, name) if name[0] == "_" and name[1] != "_":
                assert ast.unparse(owner) == "self", ast.unparse(node)
