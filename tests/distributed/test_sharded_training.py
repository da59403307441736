"""Layers and accelerated models under FSDP2 and DDP, against a single process."""

import copy
import runpy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from conftest import DEVICE, ROOT
from ranks import RANKS, on_ranks
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch_calls import assert_close, assert_same

import kernfit
from kernfit.nn import S4D, SKLinear


def whole(model):
    return {
        name: (it.full_tensor() if hasattr(it, "full_tensor") else it).clone()
        for name, it in model.state_dict().items()
    }


def sharded(model, parts):
    mesh = init_device_mesh(DEVICE, (RANKS,))
    for it in (*parts(model), model):
        fully_shard(it, mesh=mesh)
    return model.to_empty(device=DEVICE)


def trained(model, loss, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(2):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    return whole(getattr(model, "module", model))


def check(build, parts, initialize, loss, batch, folder):
    """From `meta` to a checkpoint. Each rank has its part of the batch."""
    with torch.device("meta"):
        model, again, single = build(), build(), build()
    torch.manual_seed(dist.get_rank())
    initialize(sharded(model, parts))
    start, everyones = whole(model), [None] * RANKS
    dist.all_gather_object(everyones, [it.cpu() for it in start.values()])
    assert_same(everyones[0], everyones[-1])

    single.to_empty(device=DEVICE).load_state_dict(start)
    replica, row = copy.deepcopy(single), batch.chunk(RANKS)[dist.get_rank()]
    wanted = trained(single, loss, batch)
    for it in (model, DistributedDataParallel(replica)):
        found = trained(it, loss, row)
        changes = [[at[name] - start[name] for name in start] for at in (found, wanted)]
        assert_close(*changes, 1e-3)

    checkpoint.save(get_model_state_dict(model), checkpoint_id=folder)
    loaded = get_model_state_dict(sharded(again, parts))
    checkpoint.load(loaded, checkpoint_id=folder)
    again.load_state_dict(loaded)
    assert_same(whole(again).values(), whole(model).values())
    return start


def layers(folder):
    def initialize(model):
        for it in model:
            it.reset_parameters()

    torch.manual_seed(0)
    start = check(
        lambda: torch.nn.Sequential(S4D(3, 4), SKLinear(9, 5, 1, 3)),
        list,
        initialize,
        lambda model, u: model(u).square().mean(),
        torch.randn(2, 3, 9, device=DEVICE),
        folder,
    )
    torch.manual_seed(0)  # as on the first rank
    plain = torch.nn.Sequential(
        S4D(3, 4, device=DEVICE), SKLinear(9, 5, 1, 3, device=DEVICE)
    )
    assert_same(start.values(), plain.state_dict().values())


def accelerated(folder):
    import transformers
    from tiny_models import config_of, stock, tokens
    from torch.distributed.checkpoint.state_dict import (
        StateDictOptions,
        set_model_state_dict,
    )

    def initialize(model):
        options = StateDictOptions(full_state_dict=True)
        set_model_state_dict(model, stock("mamba2").state_dict(), options=options)

    check(
        lambda: kernfit.accelerate(transformers.Mamba2ForCausalLM(config_of("mamba2"))),
        lambda model: [model.backbone.layers[0].mixer, *model.backbone.layers],
        initialize,
        lambda model, ids: model(ids, labels=ids, use_cache=False).loss,
        tokens(2, 6),
        folder,
    )


@pytest.mark.parametrize("what", [layers, accelerated])
def test_building_training_saving_and_loading(what, tmp_path):
    on_ranks(RANKS, what, tmp_path)


def the_example():
    losses = runpy.run_path(ROOT / "examples/distributed.py")["train"](DEVICE, 5, 16, 8)
    assert losses[-1] < 0.7 * losses[0]


def test_the_example_learns():
    on_ranks(RANKS, the_example)
