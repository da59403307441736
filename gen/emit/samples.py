"""The module that tells a package's `warmup` what its tables do not."""

import math

from kernfit.config.reader import Config
from kernfit.emit.filling import UNFORMATTED, filled_item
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
        scalars = ", ".join(
            f"{it.name!r}: {number(it.default)}" for it in family.all(Scalar)
        )
        samples = {it.name: list(it.samples) for it in variants if it.samples}
        dims = {dim for it in family.all(Tensor) for dim in it.dims}
        sizes = [it.name for it in family.all(Size) if it.name not in dims]
        usual: dict[str, object] = {it.name: it.typical for it in family.all(Size)}
        usual |= {it.name: it.default for it in family.all(Dtype)}
        varying = [it.name for it in family.all(Size) if it.varies]
        varying += [it.name for it in family.all(Flag)]
        fields = {
            "scalars": f"{{{scalars}}}",
            "switches": switches,
            "sizes": sizes,
            "samples": samples,
            "usual": usual,
            "varying": varying,
        }
        row = ", ".join(f"{key!r}: {it}" for key, it in fields.items())
        rows.append(filled_item(f"{source.name!r}: {{{row}}}"))
    return (
        '"""Values for what the variants leave open, from which `warmup` starts."""\n\n'
        f"{UNFORMATTED}from typing import Any\n\n"
        f"OPERATIONS: dict[str, dict[str, Any]] = {{\n{''.join(rows)}}}\n"
    )
