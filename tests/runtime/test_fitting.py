"""Which compilation of a kernel is kept."""

from types import SimpleNamespace

import pytest

from kernfit.kernels._shared.launch.compiler import fitted
from kernfit.kernels._shared.launch.plan import DoesNotFit
from kernfit.kernels._shared.launch.races import overwrites_an_operand

LOADS = [
    "%token = ttg.async_copy_global_to_local %pointers, %slot mask %mask",
    "ttng.async_tma_copy_global_to_local %tiles[%row, %zero] %slot, %barrier, %true",
]


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize(
    "buffers, pendings, races", [(2, 1, True), (3, 1, False), (2, 0, False)]
)
def test_a_load_into_a_running_products_operand(load, buffers, pendings, races):
    lines = [
        f"%ring = ttg.local_alloc : () -> !ttg.memdesc<{buffers}x64x64xbf16>",
        "%slot = ttg.memdesc_index %ring[%index]",
        load,
        load,
        "%sum = ttng.warp_group_dot %left, %slot, %zeros {isAsync = true}",
        f"%done:2 = ttng.warp_group_dot_wait %sum, %slot {{pendings = {pendings} : i32}}",
        load,
    ]
    assert overwrites_an_operand("\n".join(lines)) == races


@pytest.mark.parametrize("ctas, error", [(4, DoesNotFit), (1, RuntimeError)])
def test_only_a_cluster_that_fails_to_compile_is_passed_over(ctas, error):
    def build(**_):
        raise RuntimeError("PassManager::run failed")

    with pytest.raises(Exception) as caught:
        fitted(SimpleNamespace(options={"num_ctas": ctas}), build, 2**16)
    assert caught.type is error
