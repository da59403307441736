"""The module that tells a package's `warmup` what its tables do not."""

import math

from kernfit.config.reader import Config
from kernfit.emit.formatting import formatted
from kernfit.spec import Derived, Dtype, Flag, Scalar, Size, Switch, Tensor


def number(value: float) -> str:
    """A float as source."""
    return repr(float(value)) if math.isfinite(value) else f'float("{value}")'


def render_samples(config: Config) -> str:
    rows = []
    for source, variants in config.variants.items():
        family = source.spec
        switches = [it.name for it in family.all(Switch)]
        # Some derived values narrow a switch of their own name.
        switches += [
            it.name for it in family.all(Derived) if it.name in it.expression.split()
        ]
        scalars = "".join(
            f"{it.name!r}: {number(it.default)}," for it in family.all(Scalar)
        )
        samples = {it.name: list(it.samples) for it in variants if it.samples}
        dims = {dim for it in family.all(Tensor) for dim in it.dims}
        sizes = [it.name for it in family.all(Size) if it.name not in dims]
        usual: dict[str, object] = {it.name: it.typical for it in family.all(Size)}
        usual |= {it.name: it.default for it in family.all(Dtype)}
        varying = [it.name for it in family.all(Size) if it.varies]
        varying += [it.name for it in family.all(Flag)]
        rows.append(
            f"{source.name!r}: {{'scalars': {{{scalars.rstrip(',')}}}, "
            f"'switches': {switches}, 'sizes': {sizes}, 'samples': {samples}, "
            f"'usual': {usual}, 'varying': {varying}}},"
        )
    doc = '"""Values for what the variants leave open, from which `warmup` starts."""'
    return formatted(
        f"{doc}\n\nfrom typing import Any\n\n"
        f"OPERATIONS: dict[str, dict[str, Any]] = {{{''.join(rows)}}}\n"
    )
