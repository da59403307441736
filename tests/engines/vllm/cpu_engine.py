"""The whole of vLLM's CUDA engine on a CPU: scheduler, runner, models and Triton kernels.

Import this before vLLM. It stands in only for the device: the platform, streams, pinned memory
and CUDA graphs. The plug-in loads as it does for users, through its entry point.
"""

# ruff: noqa: E402

import atexit
import contextlib
import os
import sys
import tempfile
import types
from unittest import mock

import cpu_graphs
import torch

from benchmarks.vllm_engine import QUIET, start

HOME = tempfile.TemporaryDirectory()
atexit.register(HOME.cleanup)
os.environ.update(QUIET, VLLM_CACHE_ROOT=HOME.name, VLLM_CONFIG_ROOT=HOME.name)
os.environ.update(CUDA_VISIBLE_DEVICES="", KERNFIT_KERNELS="kernfit")

import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum


def returning(value):
    return staticmethod(lambda *_, **__: value)


class CudaOnCpu(Platform):
    _enum = PlatformEnum.CUDA
    device_name = device_type = "cpu"
    dispatch_key, dist_backend, simple_compile_backend = "CPU", "gloo", "eager"

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = f"{__name__}.Worker"

    get_attn_backend_cls = returning(
        "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
    )
    get_punica_wrapper = returning(
        "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"
    )
    get_static_graph_wrapper_cls = returning(
        "vllm.compilation.cuda_graph.CUDAGraphWrapper"
    )
    get_device_capability = returning(DeviceCapability(8, 0))
    get_device_name, current_device = returning("cpu"), returning(torch.device("cpu"))
    get_device_total_memory, get_current_memory_usage = returning(2**34), returning(0)
    num_compute_units = device_count = returning(4)
    is_pin_memory_available = returning(False)
    support_hybrid_kv_cache = support_static_graph_mode = returning(True)
    opaque_attention_op = returning(True)
    import_kernels = manual_seed_all = set_device = returning(None)
    get_global_graph_pool = graph_pool_handle = returning(None)


vllm.platforms._current_platform = CudaOnCpu()
for query in ("fp8", "block_fp8", "fp4"):  # which vLLM asks its CUDA library on import
    setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{query}", lambda _: False)
torch.ops._C_cuda_utils.get_max_shared_memory_per_block_device_attribute = (
    lambda _: 2**16
)
torch.ops._C.silu_and_mul = None  # looked up, though the PyTorch form runs
for unused in (  # imported and never called. They need CUDA or torchvision
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.model_executor.kernels.linear.cute_dsl.gemm_rs_ar",
    "vllm.device_allocator.cumem",
    "vllm.compilation.passes.pass_manager",
    "transformers.models.qwen2_vl.image_processing_qwen2_vl",
):
    sys.modules[unused] = mock.MagicMock(maybe_init_gemm_rs_ar=lambda *_, **__: False)

import vllm.v1.worker.cpu.shm  # noqa: F401  vLLM's own stand-ins for streams and events
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.models import qwen3_next, registry
from vllm.v1.worker import gpu_worker, mamba_utils
from vllm.v1.worker.gpu import cudagraph_utils, model_runner
from vllm.v1.worker.worker_base import CompilationTimes

torch.accelerator.max_memory_allocated = lambda: 0
torch.accelerator.current_device_index = lambda: 0
torch._C._cuda_clearCublasWorkspaces = torch.accelerator.empty_host_cache = lambda: None
torch.cuda.get_device_capability = lambda *_: (8, 0)
model_runner.GPUModelRunner._dummy_sampler_run = returning(None)  # it asks for a GPU
registry._run_in_subprocess = lambda inspect: inspect()
# The experts' kernels are CUDA, so the test models' experts give zero.
qwen3_next.Qwen3NextSparseMoeBlock.forward = lambda _, x: torch.zeros_like(x)
mamba_utils._TEMPORAL_TILES = 1  # each is a program to interpret


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.rank, "gloo"
        )
        self.init_snapshot = types.SimpleNamespace(free_memory=2**34)
        self._init_workspace_and_model_runner()

    def load_model(self, **options):
        super().load_model(**options)
        for it in self.model_runner.model.modules():
            for kernel in ("use_fused_embedding", "use_fused_qk_norm_rope_gate"):
                if hasattr(
                    it, kernel
                ):  # one is CUDA, and Dynamo cannot trace the interpreter
                    setattr(it, kernel, False)

    def _scoped_allocator_max_split(self, **_):
        return contextlib.nullcontext()


cpu_graphs.stand_in()
torch.cuda.graph = cpu_graphs.capturing
torch.cuda.is_current_stream_capturing = lambda: bool(cpu_graphs.Graph.capturing)
cudagraph_utils.capture_pool = lambda *_, **__: contextlib.nullcontext()
cudagraph_utils.graph_capture = lambda *_: contextlib.nullcontext(mock.Mock())
torch.ops._C.weak_ref_tensor = lambda tensor: tensor

DEFAULTS = dict(dtype="bfloat16", max_model_len=128, max_logprobs=-1, max_num_seqs=4)
DEFAULTS |= dict(block_size=16, max_num_batched_tokens=48, kv_cache_memory_bytes=2**23)


@contextlib.contextmanager
def started(folder, graphs=(), compilation=(), **options):
    """`graphs` are the tokens of each full CUDA graph."""
    config = dict(mode=0, custom_ops=["none"], cudagraph_capture_sizes=list(graphs))
    config["cudagraph_mode"] = "FULL_DECODE_ONLY" if graphs else "NONE"
    options = DEFAULTS | {"compilation_config": config | dict(compilation)} | options
    with mock.patch("gc.collect"):  # a dozen of them take longer than all else
        try:
            engine = start(str(folder), **options)
        except Exception:
            cleanup_dist_env_and_memory()  # or the next engine would find this one's groups
            raise
        try:
            yield engine
        finally:
            engine.engine_core.shutdown()


@contextlib.contextmanager
def idle(folder, **options):
    """An engine with its pages, which has run nothing. The interpreter cannot run vLLM's own mixers."""
    with (
        mock.patch.object(model_runner.GPUModelRunner, "profile_run"),
        mock.patch.object(
            Worker, "compile_or_warm_up_model", returning(CompilationTimes(0, 0))
        ),
        started(folder, **options) as engine,
    ):
        yield engine


def layers_of(engine):
    """The recurrent ones."""
    layers = engine.vllm_config.compilation_config.static_forward_context.values()
    return [it for it in layers if isinstance(it, MambaBase)]
