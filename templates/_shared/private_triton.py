"""Every private name of Triton that kernfit uses, tested on Triton 3.6 to 3.9."""

import functools
import pkgutil
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget as GPUTarget
from triton.compiler import ASTSource
from triton.compiler.code_generator import CodeGenerator
from triton.language.core import is_builtin as is_builtin
from triton.runtime._allocation import _allocator
from triton.runtime.errors import OutOfResources as OutOfResources
from triton.runtime.jit import mangle_type as mangle_type

from .private_torch import empty_on_gpu

Method = Callable[..., Any]
# Positions among the arguments of a loaded kernel.
PROGRAMS, STREAM, _SCRATCH = 0, 3, 7
_RUNTIME = triton.knobs.runtime
_TURNS = threading.Condition()
_BUILDING: list[Any] = []
_OLDEST = triton.__version__.startswith("3.6.")
# Triton 3.6 makes a tensor of a constant that a function returns, and 3.9 does not.
RETURNS_CONSTANTS = hasattr(CodeGenerator, "decide_return_type")
# Gluon's modules, each with the names that have changed since 3.6: the new, and the old.
_GLUON, _HOPPER = "triton.experimental.gluon", "language.nvidia.hopper"
_SHARED = "shared_memory_descriptor"
_COPIES = (
    "async_load async_copy_global_to_shared",
    "async_store async_copy_shared_to_global",
)
GLUON = {
    "gluon": (_GLUON, []),
    "gl": (f"{_GLUON}.language", [["barrier", "thread_barrier"]]),
    "hopper": (f"{_GLUON}.{_HOPPER}", []),
    "mbarrier": (f"{_GLUON}.{_HOPPER}.mbarrier", []),
    "cpasync": (f"{_GLUON}.language.nvidia.ampere.async_copy", [_COPIES[0].split()]),
    "smem": (f"{_GLUON}.language:{_SHARED}", [["reinterpret", "_reinterpret"]]),
    "tma": (f"{_GLUON}.{_HOPPER}.tma", [it.split() for it in _COPIES]),
}


@triton.language.core.builtin
def async_atomic_add(rows: Any, start: Any, tile: Any, _semantic: Any = None) -> None:
    """Gluon's `tma` has this from Triton 3.8 on."""
    add = pkgutil.resolve_name("triton._C.libtriton:ir.DESCRIPTOR_REDUCE_KIND.ADD")
    start = _semantic._convert_to_ir_values(start, require_i64=False)
    _semantic.builder.create_async_tma_reduce(add, rows.handle, start, tile.handle)


def is_gluon(kernel: Any) -> bool:
    """Also of an interpreted one."""
    return bool(
        getattr(kernel, "is_modelled", False)
        or hasattr(kernel, "is_gluon")
        and kernel.is_gluon()
    )


def interpreting() -> bool:
    return bool(_RUNTIME.interpret)


def profiled() -> Any:
    """True while a profiler has set hooks, which only Triton's slow path calls."""
    enter, leave = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook
    return getattr(enter, "calls", enter) or getattr(leave, "calls", leave)


def cuobjdump() -> str:
    return str(triton.knobs.nvidia.cuobjdump.path)


def current_target() -> Any:
    return triton.runtime.driver.active.get_current_target()


def sms_and_shared_memory(device: int) -> tuple[int, int]:
    properties = triton.runtime.driver.active.utils.get_device_properties(device)
    return properties["multiprocessor_count"], properties["max_shared_mem"]


def tensor_memory(compiled: Any) -> tuple[int, int]:
    """The columns that a kernel takes, and the most that Triton loads."""
    columns = getattr(compiled.metadata, "tmem_size", None) or 0
    return columns, 576 if compiled.metadata.target.arch == 107 else 512


def parameters(kernel: Any) -> list[tuple[bool, bool, bool]]:
    """For each parameter: is it constexpr, specialized on 1, specialized on divisibility?"""
    return [
        (
            it.is_constexpr,
            not it.do_not_specialize,
            not (it.do_not_specialize or it.do_not_specialize_on_alignment),
        )
        for it in kernel.params
    ]


def make_caches(kernel: Any, device: int) -> None:
    _ = kernel.cache_key, kernel.device_caches[device]


def compile_for(target: Any, kernel: Any, arguments: Any, **options: Any) -> Any:
    """`arguments` is a launch's specialization. The target need not be present."""
    signature, constants, attributes = {}, {}, {}
    for index, (name, (kind, value, *narrow)) in enumerate(
        zip(kernel.arg_names, arguments, strict=True)
    ):
        signature[name] = kind
        if kind == "constexpr":
            constants[name] = value
        elif value > 1:
            attributes[index,] = [["tt.divisibility", value]]
        if narrow and triton.knobs.amd.use_buffer_ops:
            attributes.setdefault((index,), []).append(["tt.pointer_range", 32])
    gluon = is_gluon(kernel) and pkgutil.resolve_name(
        f"{_GLUON}._runtime:GluonASTSource"
    )
    source = (gluon or ASTSource)(kernel, signature, constants, attributes)
    try:
        return triton.compile(source, target, options)
    except RuntimeError:
        if all(len(it) == 2 for it in arguments):
            raise
    # With a range on its pointers, Triton 3.6 fails on a `tl.where` between two.
    return compile_for(target, kernel, [it[:2] for it in arguments], **options)


def _load_alone(compiled: Any) -> None:
    """Triton 3.6 gives all its launchers' C modules one name, so importing one again can
    overwrite the function that another thread is about to take from its own.

    Building one is slow, and so happens side by side, for a copy that is thrown away.
    """
    with _TURNS:
        _BUILDING.append(compiled)
    try:
        triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)
    finally:
        with _TURNS:
            _BUILDING.remove(compiled)
            _TURNS.notify_all()
    with _TURNS:
        _TURNS.wait_for(lambda: not _BUILDING)
        _ = compiled[1, 1, 1]


def load(compiled: Any, programs: int) -> tuple[Method, Method, list[Any]]:
    """Two ways to launch, and the arguments that come before the kernel's own.

    `run(*arguments)` is quick, and `hooked(arguments)` calls a profiler's hooks. Raises
    `OutOfResources`, or `TooManyThreads` where Triton would not. Both return the memory of the
    kernel's descriptors, to be held while launches follow that may run beside it.
    """
    _load_alone(compiled)
    run, unwrapped = compiled.run, []
    if isinstance(run, functools.partial):
        # Triton refuses too many threads once, then leaves a launcher that raises.
        raise TooManyThreads(
            f"{compiled.name} needs more threads than the GPU gives it"
        )
    scratch = getattr(compiled.metadata, "global_scratch_size", 0)
    if _OLDEST and hasattr(run, "launch_pdl") and not run.profile_scratch_size:
        # Straight to the C function, past a wrapper that would only add these.
        unwrapped = [run.launch_cooperative_grid, run.launch_pdl, None, None]
        run = run.launch
        if scratch:
            size = scratch * compiled.metadata.num_ctas
            run = functools.partial(_giving_scratch, run, size)
    elif scratch:
        run = functools.partial(_with_scratch, run)
    # The grid, the stream, the kernel, and no hooks.
    head = [programs, 1, 1, 0, compiled.function, *unwrapped]
    head += [compiled.packed_metadata, None, None, None]

    def hooked(args: list[Any]) -> Any:  # which also keeps the kernel alive
        launch = compiled[args[PROGRAMS], 1, 1]
        return _with_scratch(launch, *args[len(head) :], stream=args[STREAM])

    return run, hooked, head


def _giving_scratch(launch: Method, size: int, *args: Any) -> Any:
    """`size` bytes for each program's tensor descriptors."""
    scratch = _allocate(size * args[PROGRAMS])
    launch(*args[:_SCRATCH], scratch.data_ptr(), *args[_SCRATCH + 1 :])
    return scratch


def _with_scratch(launch: Method, *args: Any, **options: Any) -> Any:
    """Tensor descriptors need memory. The user's own allocator is left as it is."""
    made: dict[int, torch.Tensor] = {}
    token = _allocator.set(lambda size, *_: made.setdefault(len(made), _allocate(size)))
    try:
        launch(*args, **options)
    finally:
        _allocator.reset(token)
    return made


def _allocate(size: int) -> torch.Tensor:
    return empty_on_gpu((size,), (1,), torch.uint8)


class TooManyThreads(Exception):
    pass


# The interpreter's names that we patch, by role. They are strings, so that the interpreter
# is imported only under TRITON_INTERPRET=1.
_INTERPRETER = "triton.runtime.interpreter:"
_BUILDER = _INTERPRETER + "InterpreterBuilder."
SEAMS = {
    "module": _INTERPRETER,
    "handle": _INTERPRETER + "TensorHandle",
    "builder class": _INTERPRETER + "InterpreterBuilder",
    "options": _INTERPRETER + "interpreter_builder.options",
    "toward zero": _INTERPRETER + "_ir.ROUNDING_MODE.RTZ",
    "launch": _INTERPRETER + "GridExecutor.__call__",
    "semantic": _INTERPRETER + "interpreter_semantic",
    "rewriter": _INTERPRETER + "FunctionRewriter.ast_transformer",
    "run": _INTERPRETER + "InterpretedFunction.run",
    "argument": _INTERPRETER + "_implicit_cvt",
    "patch language": _INTERPRETER + "_patch_lang",
    "patch builtins": _INTERPRETER + "_patch_builtin",
    "patch tensor": _INTERPRETER + "_patch_lang_tensor",
    "patches": _INTERPRETER + "_LangPatchScope",
    "numpy dtype": _INTERPRETER + "_get_np_dtype",
    "reduce": _INTERPRETER + "ReduceScanOpInterface.apply",
    "scan": _INTERPRETER + "ScanOps.generic_scan",
    "cast": _BUILDER + "cast_impl",
    "float cast": _BUILDER + "create_fp_to_fp",
    "unary": _BUILDER + "unary_op",
    "binary": _BUILDER + "binary_op",
    "ternary": _BUILDER + "ternary_op",
    "fma": _BUILDER + "create_fma",
    "all ones": _BUILDER + "get_all_ones_value",
    "dot": _BUILDER + "create_dot",
    "load": _BUILDER + "create_masked_load",
    "store": _BUILDER + "create_masked_store",
    "set grid": _BUILDER + "set_grid_dim",
    "set program": _BUILDER + "set_grid_idx",
    "new tile type": "triton.language:block_type.__init__",
    "new tensor": "triton.language:tensor.__init__",
}


def seam(role: str) -> Any:
    return pkgutil.resolve_name(SEAMS[role])


def replace(role: str, value: Any) -> None:
    module, _, path = SEAMS[role].partition(":")
    owner, _, name = path.rpartition(".")
    setattr(pkgutil.resolve_name(f"{module}:{owner}"), name, value)


def wrap(role: str, around: Method) -> Callable[[], None]:
    """Have `around(original, ...)` called in a seam's place. Returns what undoes that."""
    original = seam(role)
    replace(role, lambda *args, **kwargs: around(original, *args, **kwargs))
    return functools.partial(replace, role, original)


def unspecialized(interpreted: Any) -> set[str]:
    """The parameters that an interpreted kernel lists in `do_not_specialize`."""
    listed = interpreted.kwargs["do_not_specialize"] or ()
    return {interpreted.arg_names[it] if type(it) is int else it for it in listed}


def add_bf16_constants(make: Callable[[float], Any]) -> None:
    seam("builder class").get_bf16 = lambda _, value: make(value)
