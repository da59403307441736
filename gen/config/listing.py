"""What `kernfit list` prints."""

from rich.table import Table

from kernfit.config.layouts import layout_names
from kernfit.config.reader import Config
from kernfit.config.spelling import spelled
from kernfit.console import table
from kernfit.family.loading import Source
from kernfit.spec import Input, Knob, Size


def variants_table(config: Config) -> Table:
    result = table("family", "variant", "assumptions", "")
    for variant in config.select():
        note = "" if variant.dispatched else "runs only when forced"
        result.add_row(variant.source.name, variant.name, str(variant.rank), note)
    return result


def axes_table(source: Source) -> Table:
    family = source.spec
    result = table("key", "values", "default", "meaning")
    for axis in family.axes.values():
        values = ", ".join(map(spelled, axis.choices)) or "n, multiple of n, at most n"
        limit = (
            f" (up to {axis.maximum})"
            if isinstance(axis, Size) and axis.maximum
            else ""
        )
        result.add_row(
            axis.name, f"{values}, dynamic", spelled(axis.default), axis.doc + limit
        )
    for tensor in family.all(Input):
        shape = f"[{', '.join(tensor.dims)}]"
        result.add_row(
            f"layout.{tensor.name}",
            ", ".join(layout_names(tensor)),
            "contiguous",
            shape,
        )
    strides = "n, a product of sizes, multiple of n, contiguous, broadcast, dynamic"
    result.add_row(
        "strides.TENSOR.SIZE", strides, "by layout", "one stride, in elements"
    )
    result.add_row(
        "align.TENSOR", "16, any", "16; any if small", "bytes of its address"
    )
    result.add_row("index_bits", "32, 64", "32", "width of offsets")
    if source.backward:
        result.add_row(
            "backward", "true, false", "false", "also cut the gradients' kernels"
        )
    result.add_row(
        "sample.AXIS", "a value", "a typical one", "what `tune` and `bench` run"
    )
    if "name" not in family.axes:
        result.add_row("name", "a word", "by its keys", "of the variant and its file")
    result.add_row("dispatch", "true, false", "true", "false: runs only when forced")
    for key, owner in (("knobs", source), ("backward_knobs", source.backward)):
        for knob in owner.spec.all(Knob) if owner else ():
            if knob.choices:
                values = ", ".join(map(spelled, knob.choices))
                result.add_row(
                    f"{key}.{knob.name}", values, "by heuristic", "speed only"
                )
    return result
