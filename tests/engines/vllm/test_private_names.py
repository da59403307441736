"""The plug-in's hold on vLLM: that each name is there, that one module has them, and that it is light."""

import ast
import pkgutil

import cpu_engine  # noqa: F401
import pytest
from conftest import ROOT
from generating import python
from vllm.model_executor.models import ModelRegistry

from kernfit.templates._engines.vllm import models
from kernfit.templates._engines.vllm import private_vllm as vllm

HOOKS = {
    vllm.QWEN: "_forward_core _forward_core_fused_norm_packed fix_query_key_value_ordering split_ba",
    vllm.OLMO: "_forward_core_fused_norm_packed",
    vllm.KIMI: "_forward",
    vllm.MAMBA2: "conv_ssm_forward _project_in",
    vllm.name_of(
        vllm.MambaBase
    ): "bind_kv_cache get_attn_backend get_cache_checkpoint_alignment"
    " get_kv_cache_config get_kv_cache_spec get_state_dtype get_state_shape",
    "vllm.platforms.interface:Platform": "update_block_size_for_backend",
}
NAMES = [f"{owner}.{it}" for owner, names in HOOKS.items() for it in names.split()]


@pytest.mark.parametrize(
    "name", [*NAMES, vllm.STATE_COPIES, vllm.QWEN_WARM_UP, vllm.BATCHING]
)
def test_a_name_is_there(name):
    assert callable(pkgutil.resolve_name(name))


@pytest.mark.parametrize("name", models.MODELS)
def test_a_model_is_there(name):
    assert name in ModelRegistry.get_supported_archs()


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("templates/_engines/vllm/*.py")), ids=lambda it: it.name
)
def test_one_module_has_the_private_names(path):
    uses = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and not node.level:
            uses |= {node.module} if node.module.startswith("vllm") else set()
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            uses |= {node.attr} if node.attr[0] == "_" != node.attr[1] else set()
    assert bool(uses - {"vllm.platforms"}) == (path.name == "private_vllm.py"), uses


UNASKED = """
import sys
from importlib.metadata import entry_points

entry_points(group="vllm.general_plugins")["kernfit"].load()()
print(*sys.modules)
"""


def test_unasked_it_imports_nothing_heavy(monkeypatch):
    monkeypatch.delenv("KERNFIT_KERNELS")
    modules = set(python("-c", UNASKED).split())
    assert "kernfit.templates._engines.vllm.plugin" in modules
    assert not modules & {"torch", "triton", "numpy", "vllm", "kernfit.kernels"}
