"""What the first release read from an input's name, for families that rely on it."""

from dataclasses import replace

from kernfit.spec import Declaration, Family, Input, Offsets

LABELS = {"initial": "initial_state", "initial_z": "initial_state's z"}


def with_conventions(family: Family) -> Family:
    """The family, with those meanings declared wherever it declares no other."""
    sizes = {dim for it in family.all(Input) for dim in it.dims}

    def declared(item: Declaration) -> Declaration:
        if type(item) is not Input:
            return item
        offsets = item.name == "cu_seqlens" and len(item.dims) == 1 and "T" in sizes
        if offsets and family.is_integer(item):
            return Offsets(**vars(item), into="T")
        return replace(item, label=item.label or LABELS.get(item.name))

    return replace(family, declarations=[declared(it) for it in family.declarations])
