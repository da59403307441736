"""Imports SGLang where there is no GPU, and stands in for what it lacks there.

Import this before SGLang. Nothing here touches the recurrent layers, their pools or the radix cache's decisions.
"""

import contextlib
import os
import sys
import warnings
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from unittest.mock import MagicMock

import torch
from transformers.utils import is_torchvision_available

# On loopback, with no reports of usage. The ranks meet in a file.
os.environ.update(
    CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1"
)
os.environ.update(HF_HUB_OFFLINE="1", DO_NOT_TRACK="1", SGLANG_HOST_IP="127.0.0.1")
os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(SGLANG_USE_MESSAGE_QUEUE_BROADCASTER="0")

# For images and notebooks.
ABSENT = ("torchvision", "IPython", "sglang.srt.managers.multimodal_processor")


class Absent(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return MagicMock(name=name)


class StandIns(MetaPathFinder, Loader):
    def find_spec(self, name, path, target=None):
        if name in ABSENT or name.partition(".")[0] in ABSENT:
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


def no_attention(backend, q, k, v, layer, *arguments, **keywords):
    return q.new_zeros(len(q), layer.tp_q_head_num * layer.v_head_dim)


def unpinned(factory):
    return lambda *arguments, pin_memory=False, **keywords: factory(
        *arguments, **keywords
    )


def allow_lora():
    """An adapter's weights are read from its file, though the model's are made up."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.model_loader.loader import DefaultModelLoader

    start = DefaultModelLoader.__init__
    DefaultModelLoader.__init__ = lambda loader, config: start(loader, LoadConfig())
    for name in ("tensor", "zeros", "empty"):
        setattr(torch, name, unpinned(getattr(torch, name)))


def allow_fp8():
    from sglang.kernels.ops.gemm import fp8_kernel

    fp8_kernel.get_device_name = lambda: "cpu"


def allow_determinism():
    """SGLang's own products stay as they are."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    ModelRunner.maybe_enable_batch_invariant_mode = lambda runner: None


def allow_stock_kernels():
    """SGLang's own for the recurrent layers, in their Triton forms."""
    import triton.language as tl
    from sglang.kernels.ops.mamba import causal_conv1d_triton
    from sglang.srt.layers.attention.mamba import mamba
    from triton.language.extra import libdevice
    from triton.runtime.autotuner import Autotuner

    import kernfit.kernels._shared.interpreter.interpreted  # noqa: F401, which mends the interpreter

    mamba.causal_conv1d_fn = causal_conv1d_triton.causal_conv1d_fn
    mamba.causal_conv1d_update = causal_conv1d_triton.causal_conv1d_update
    mamba.causal_conv1d_fn_triton = mamba.causal_conv1d_fn
    mamba.causal_conv1d_update_triton = mamba.causal_conv1d_update
    libdevice.exp = lambda x: tl.exp(x)
    torch.cpu.device = lambda index: contextlib.nullcontext()
    # The interpreter replaces tl's functions, but not these names for them.
    for name, module in list(sys.modules.items()):
        for alias, it in (
            list(vars(module).items()) if name.startswith("sglang.kernels") else ()
        ):
            if isinstance(it, FunctionType) and tl.core.is_builtin(it):
                setattr(module, alias, lambda x, it=it: getattr(tl, it.__name__)(x))
    # There is nothing to time here.
    Autotuner.prune_configs = lambda tuner, keywords: tuner.configs[:1]
    Autotuner._bench = lambda tuner, *arguments, **keywords: [0.0]


def import_sglang():
    """Once, for all the processes that the tests fork."""
    is_torchvision_available()  # transformers remembers that there is none
    sys.meta_path.insert(0, StandIns())
    with warnings.catch_warnings(action="ignore"):
        import sglang.srt.managers.scheduler  # noqa: F401
        from sglang.kernels.ops.speculative import cache_locs, spec_tree
        from sglang.srt.arg_groups import mamba_hook, speculative_hook
        from sglang.srt.distributed import bootstrap
        from sglang.srt.layers.attention import attention_registry  # noqa: F401
        from sglang.srt.layers.attention.linear import kda_backend  # noqa: F401
        from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
        from sglang.srt.layers.rotary_embedding import base
        from sglang.srt.models import registry  # noqa: F401

    # As by default on a GPU, the radix cache tracks states, and scheduling overlaps drafts.
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    speculative_hook._disable_overlap_schedule_for_cpu = lambda arguments: None
    bootstrap._bind_threads_if_cpu = lambda device: None
    bootstrap._init_cpu_threads_env = lambda **_: None
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.cuda.synchronize = lambda device=None: None
    # These choose forms in PyTorch or Triton over those in CUDA.
    base._is_mps = spec_tree._is_xpu = cache_locs._is_xpu = True
    # Drafts and Kimi's MLA need this backend, whose kernels are slow to interpret.
    TritonAttnBackend.forward_extend = TritonAttnBackend.forward_decode = no_attention


import_sglang()
