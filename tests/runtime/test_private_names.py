"""The private names of torch and Triton: that each is there, and used in one place."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from conftest import ROOT
from generating import python
from torch.autograd import forward_ad

from kernfit.templates._shared import private_torch, private_triton

pytestmark = pytest.mark.host

NAMES = """
    torch._C:_is_tracing
    torch._C:_increment_version
    torch._C:_are_functorch_transforms_active
    torch._C:_FunctionBase.apply
    torch._C:_dispatch_keys
    torch._C:_DisableTorchDispatch
    torch._C:DispatchKey.Python
    triton.knobs:runtime.launch_exit_hook.calls
    triton.knobs:amd.use_buffer_ops
    torch._C:_is_any_autocast_enabled
    torch._C:_dynamo.guards.TensorGuards.check
    torch._C:_dynamo.guards._empty_strided_cuda
    torch.autograd.forward_ad:_current_level
    torch:Tensor._neg_view
    torch:_assert_async
    torch._library.fake_impl:allocate_size
    triton.backends.compiler:GPUTarget
    triton.backends.driver:DriverBase.get_current_target
    triton.compiler:ASTSource
    triton.compiler:CompiledKernel.run
    triton.knobs:runtime.interpret
    triton.knobs:runtime.launch_enter_hook.calls
    triton.knobs:nvidia.cuobjdump.path
    triton.runtime.errors:OutOfResources
    triton.runtime.jit:JITFunction.cache_key
    triton.runtime.jit:KernelParam.is_constexpr
    triton.runtime.jit:mangle_type
""".split()
# What only objects have, by the class that sets it.
FIELDS = {
    "triton.runtime.jit:JITFunction": "params device_caches",
    "triton.runtime.jit:KernelParam": "do_not_specialize do_not_specialize_on_alignment",
    "triton.compiler:CompiledKernel": "function packed_metadata src",
    "triton.backends.nvidia.driver:CudaLauncher": "launch launch_cooperative_grid"
    " launch_pdl global_scratch_size profile_scratch_size",
    "triton.backends.nvidia.driver:CudaUtils": "get_device_properties",
}
PUBLIC_TRITON = re.compile(r"triton(\.(jit|cdiv|language(\.extra\b.*|\.\w+)?))?")
OURS = ("private_torch.py", "private_triton.py")


@pytest.mark.parametrize("name", [*NAMES, *private_triton.SEAMS.values()])
def test_a_name_is_there(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize(
    "owner, field", [(it, name) for it in FIELDS for name in FIELDS[it].split()]
)
def test_a_field_is_there(owner, field):
    source = inspect.getsource(pkgutil.resolve_name(owner))
    assert re.search(rf"self\.{field}\b[^=\n]*= ", source)


def test_triton_checks_no_other_limit_when_it_loads_a_kernel():
    """`launch/limits.py` checks these without a GPU."""
    source = inspect.getsource(pkgutil.resolve_name("triton.compiler:CompiledKernel"))
    limits = re.findall(r'OutOfResources\(.*"(.+)"\)', source)
    assert limits == ["shared memory", "tensor memory", "threads"]
    assert "metadata.tmem_size > max_tmem_size" in source
    assert set(re.findall(r"max_tmem_size = (\d+)", source)) <= {"512", "576"}


@pytest.mark.parametrize("name", ["_cuda_getDevice", "_cuda_getCurrentRawStream"])
def test_a_cuda_function_is_there(name):
    if torch.backends.cuda.is_built():
        bound = private_torch.current_device, private_torch.current_stream
        assert getattr(torch._C, name) in bound
    else:
        stubs = Path(torch.__file__).parent / "_C" / "__init__.pyi"
        assert f"def {name}(" in stubs.read_text()


@pytest.mark.parametrize(
    "kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"]
)
def test_each_kind_of_hook_is_seen(kind):
    module = torch.nn.Identity()
    assert not private_torch.has_hooks(module)
    getattr(module, f"register_{kind}_hook")(print)
    assert private_torch.has_hooks(module)


def test_the_bound_names_follow_torch():
    assert private_torch.dual_level() < 0 and not private_torch.any_autocast()
    with forward_ad.dual_level(), torch.autocast("cpu"):
        assert private_torch.dual_level() == 0 and private_torch.any_autocast()


def test_the_interpreter_is_not_imported_with_its_seams(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    script = "import sys, kernfit.templates._shared.private_triton; print(*sys.modules)"
    assert "triton.runtime.interpreter" not in python("-c", script).split()


def private_uses(text):
    tree, origins = ast.parse(text), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            origins |= {it.asname or it.name: it.name for it in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            origins |= {
                it.asname or it.name: f"{node.module}.{it.name}" for it in node.names
            }
    paths = set(origins.values())
    attributes = [it for it in ast.walk(tree) if isinstance(it, ast.Attribute)]
    for node in attributes:
        first, _, rest = ast.unparse(node).partition(".")
        paths.add(f"{origins.get(first, '')}.{rest}")
        if first != "self" and is_private(node.attr) and node.attr in dir(torch.Tensor):
            paths.add(f"torch.Tensor.{node.attr}")
    return sorted(
        it
        for it in paths
        if re.match(r"(torch|triton)\b", it)
        and (
            any(map(is_private, it.split(".")))
            or it.startswith("triton.")
            and not (PUBLIC_TRITON.fullmatch(it) or it.endswith("__version__"))
        )
    )


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@pytest.mark.parametrize(
    "text",
    [
        "import torch; torch._C.anything()",
        "from torch.autograd import forward_ad as ad; ad._current_level",
        "from torch._dynamo import config",
        "x._neg_view()",
        "import triton; triton.runtime.driver.active",
        "from triton.language.semantic import TritonSemantic",
    ],
)
def test_a_private_use_is_noticed(text):
    assert private_uses(text)


def test_no_other_module_uses_a_private_name():
    found = {
        str(path.relative_to(ROOT)): uses
        for folder in ("gen", "templates", "examples")
        for path in (ROOT / folder).rglob("*.py")
        if path.name not in OURS and (uses := private_uses(path.read_text("utf-8")))
    }
    assert not found
