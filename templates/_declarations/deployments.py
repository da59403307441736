"""The config entries for a model in an engine, whose ranks each hold a shard of its layers."""

from dataclasses import dataclass, replace

from kernfit.errors import UserError
from kernfit.templates._declarations import sglang_entries, vllm_entries
from kernfit.templates._declarations.model_configs import Delta, Layer, Mamba
from kernfit.templates._declarations.model_entries import Entry, Keys

ENGINES = {"vllm": vllm_entries.entries, "sglang": sglang_entries.entries}
TITLES = {"vllm": "vLLM", "sglang": "SGLang"}
# The architectures whose layers a plug-in may take over.
SERVED = "qwen3_next qwen3_5 qwen3_5_moe olmo_hybrid kimi_linear".split()
SERVED += "mamba2 nemotron_h granitemoehybrid falcon_h1".split()


@dataclass(frozen=True)
class Deployment:
    engine: str
    ranks: int  # of tensor parallelism

    def check(self, architecture: str) -> None:
        if architecture not in SERVED:
            raise UserError(f"kernfit leaves this model to {TITLES[self.engine]}")

    def entries(self, layer: Layer, dtype: object) -> list[Entry]:
        return ENGINES[self.engine](self._shard(layer), dtype)

    def purpose(self, keys: Keys) -> str:
        """The end of an entry's name."""
        ranks = f"_tp{self.ranks}" * (self.ranks > 1)
        return f"{self.engine}{ranks}_{'cache' if keys.get('cached') else 'pools'}"

    def _shard(self, layer: Layer) -> Layer:
        if isinstance(layer, Delta):
            H = self._share(layer.H, "key heads")
            return replace(layer, H=H, HV=layer.HV // self.ranks)
        if isinstance(layer, Mamba):
            why = ". A norm that spans ranks is left to the engine"
            groups = self._share(layer.groups, "groups", why)
            return replace(layer, groups=groups, heads=layer.heads // self.ranks)
        return layer

    def _share(self, count: int, name: str, why: str = "") -> int:
        if count % self.ranks:
            raise UserError(
                f"--tensor-parallel is {self.ranks}; "
                f"expected a divisor of the layer's {name}, which are {count}{why}"
            )
        return count // self.ranks
