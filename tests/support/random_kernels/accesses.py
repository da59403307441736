"""Random statements on indices, masks and tensors."""

from .expressions import atomic, element, expand, index
from .scope import ROW, SCALAR, SHAPES, TILE, Bound, Index, Value
from .statements import observed


def new_index(scope, start=None, bound=None):
    """A row or a pair of indices, or one; masked, or else in bounds."""
    bounds = [it for t in scope.tensors.values() for it in t.bounds if scope.sees(it)]
    bound = bound or scope.pick([*bounds, Bound(scope.pick(scope.sizes))])
    name, pure = scope.fresh("k"), scope.inner(pure=True)
    shape = ROW if start else scope.pick([SCALAR, ROW, ROW, TILE])
    if shape != TILE and not start and scope.chance(0.3):
        lines = [f"{name} = {index(scope, bound, shape, 1, masks=False)}"]
    else:
        width = "2" if shape == TILE else "BLOCK"
        start = start or expand(
            pure, f"($int & 7) % tl.cdiv({bound}, {width}) * {width}", 0, 1
        )
        start = scope.pick([f"{start} + ", f"{start} + ", ""])
        within = f"tl.arange(0, {width})" if shape else f"($int & 7) % {width}"
        tests = [f"inside({name}, {bound}, {width})"] * 2 + [f"{name} < {bound}"]
        lines = [f"{name} = {start}{expand(pure, within, SCALAR, 0)}"]
        lines += [f"{name}_ok = {scope.pick(tests)}"]
    scope.indices[name] = Index(bound, shape, len(lines) > 1)
    if shape != TILE:  # the first dimension of a tile has no shape of its own here
        scope.values[name] = Value("int", shape)
        scope.values |= {f"{name}_ok": Value("bool", shape)} if lines[1:] else {}
    return lines + observed(scope, f"{name}_ok") * (
        len(lines) > 1 and scope.chance(0.4)
    )


def narrow_mask(scope):
    masked = [(k, it) for k, it in scope.indices.items() if it.masked]
    if found := scope.pick(it for it in masked if it[1].shape != TILE):
        name, it = found
        forms = [f"{name}_ok = {name}_ok & $bool?", f"{name}_ok &= $test"]
        return [
            expand(scope, scope.pick([*forms, f"{name} = {name} // 2"]), it.shape, 1)
        ]


def view(scope):
    source, tensor = scope.pick(scope.tensors.items())
    lines, parts, bounds = [], [], []
    for bound in tensor.bounds:
        how = scope.pick(["whole", "index", "start"])
        if how == "index" and len(parts) == len(bounds) and len(tensor.bounds) > 1:
            parts.append(index(scope, bound, SCALAR, 1, masks=False))
        elif how == "start" and not bound.start:
            start = scope.fresh("s")
            lines.append(f"{start} = {index(scope, bound, SCALAR, 1, masks=False)}")
            parts, bounds = [*parts, f"{start}:"], [*bounds, Bound(bound.size, start)]
        else:
            parts, bounds = [*parts, ":"], [*bounds, bound]
    in_place = not scope.depth and source != "buffer" and scope.chance(0.3)
    name = source if in_place else scope.fresh("p")
    text = source if set(parts) == {":"} else f"{source}[{', '.join(parts)}]"
    scope.tensors[name] = tensor._replace(bounds=tuple(bounds))
    scope.aliases.pop(name, None)
    return [*lines, f"{name} = {text}", *read(scope, name)]


def read(scope, name=None):
    place = element(scope, name or scope.pick(scope.tensors), scope.pick(SHAPES), 0)
    return place and observed(scope, f"load({place})") or []


def alike(scope, name):
    """Another tensor that can stand for this one, if there is one."""
    tensor, others = scope.tensors[name], [*scope.tensors, *[*scope.aliases] * 3]
    return scope.pick(
        other
        for other, it in zip(others, map(scope.tensors.get, others), strict=True)
        if other != name and it[:2] == tensor[:2] and it.writable >= tensor.writable
    )


def choose_tensor(scope):
    name, (first, tensor) = scope.fresh("p"), scope.pick(scope.tensors.items())
    second, test = alike(scope, first), expand(scope, "$test", SCALAR, 1)
    if not second:
        return None
    forms = [
        [f"{name} = {first}"],
        [f"{name} = {first} if {test} else {second}"],
        [f"{name} = {first}", f"if {test}:", f"    {name} = {second}"],
        [f"if {test}:", f"    {name} = {first}", "else:", f"    {name} = {second}"],
    ]
    lines, names = scope.pick(forms), [name]
    if scope.tensors[second] == tensor and scope.chance(0.4):
        names.append(scope.fresh("p"))
        lines = [f"{', '.join(names)} = {first}, {second}"]
    scope.tensors |= dict.fromkeys(names, tensor)
    scope.aliases |= dict.fromkeys(names)
    return lines + read(scope, name)


def swap(scope):
    first = scope.pick(scope.aliases)
    if second := first and alike(scope, first):
        if second in scope.aliases and scope.tensors[second] == scope.tensors[first]:
            return [f"{first}, {second} = {second}, {first}", *read(scope, first)]
        return [f"{first} = {second}", *read(scope, first)]


def write(scope):
    if name := scope.pick(k for k, it in scope.tensors.items() if it.writable):
        tensor, shape = scope.tensors[name], scope.pick(SHAPES)
        if tensor.dtype == "int32" and scope.chance(0.5):
            text = atomic(scope, element(scope, name, SCALAR, 1, masks=False))
            return [scope.pick(["", f"{scope.fresh('unused')} = "]) + text]
        if place := element(scope, name, shape, 1):
            text = scope.pick([f"${tensor.kind}?"] * 3 + ["$INT", "$bool"])
            text += scope.pick(["", "", ", mask=$bool?", ", mask=$test"])
            return [f"store({place}, {expand(scope.inner(pure=True), text, shape, 1)})"]
