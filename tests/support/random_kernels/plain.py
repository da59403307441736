"""A template's kernel as plain Triton, by syntax alone: nothing is evaluated.

A tensor is a tuple of a pointer and its strides. Every function gets the outer names as
parameters that start with `_`, and begins by giving them their own names.
"""

import ast
import copy

DTYPES = ("float32", "float16", "bfloat16", "int32", "int64")


def module(functions, kernel, ranks, numbers, constants):
    """`ranks` has the outer tensors, and the other two the remaining outer names."""
    flat = [f"_{it}_{i}" for it, rank in ranks.items() for i in range(rank + 1)]
    run_time = [*flat, *(f"_{it}" for it in numbers)]
    outer = [*run_time, *(f"_{it}" for it in constants)]
    declared = [*run_time, *(f"_{it}: tl.constexpr" for it in constants)]
    openings = (
        {it: f"{it} = _{it}" for it in numbers}
        | {it: f"{it}: tl.constexpr = _{it}" for it in constants}
        | {
            it: f"{it} = ({', '.join(f'_{it}_{i}' for i in range(rank + 1))})"
            for it, rank in ranks.items()
        }
    )
    parts, wanted = ["import triton\nimport triton.language as tl"], [kernel]
    for name in wanted:
        function = copy.deepcopy(functions[name])
        own = {it.arg for it in function.args.args}
        used = {it.id for it in ast.walk(function) if isinstance(it, ast.Name)}
        wanted += [it for it in functions if it in used and it not in wanted]
        body = _Plain(functions, outer, own).block(function.body)
        lines = [openings[it] for it in openings if it in used - own]
        lines += "\n".join(map(ast.unparse, body)).splitlines()
        parameters = ", ".join([*declared, ast.unparse(function.args)])
        head = f"@triton.jit(do_not_specialize={run_time})\ndef {name}({parameters}):"
        parts.append("\n    ".join([head, *lines]))
    return "\n\n\n".join(parts) + "\n"


def _text(node):
    return f"({ast.unparse(node)})"


def _is_whole(part):
    return isinstance(part, ast.Slice) and part.lower is None


def _parts(node):
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def _adds_axes(node):
    return all(_is_whole(it) or _text(it) == "(None)" for it in _parts(node))


class _Plain(ast.NodeTransformer):
    def __init__(self, functions, outer, defined):
        self.functions, self.outer, self.defined = functions, outer, set(defined)

    def block(self, statements):
        before = set(self.defined)
        result = [self.visit(it) for it in statements]
        self.defined = before
        return result

    def visit_If(self, node):
        node.test = self.visit(node.test)
        node.body, node.orelse = self.block(node.body), self.block(node.orelse)
        return node

    visit_While = visit_If

    def visit_For(self, node):
        node.iter, node.body = self.visit(node.iter), self.block(node.body)
        return node

    def visit_Assign(self, node):
        match node.value:  # Triton chooses between tuples by a statement only
            case ast.IfExp(test, ast.Name() as one, ast.Name() as other):
                arms = [[ast.Assign(node.targets, it, lineno=0)] for it in (one, other)]
                return self.visit(ast.If(test, *arms))
        node.value = self.visit(node.value)
        targets = ast.walk(node.targets[0])
        self.defined |= {it.id for it in targets if isinstance(it, ast.Name)}
        return node

    def visit_Name(self, node):
        return _parsed(f"tl.{node.id}") if node.id in DTYPES else node

    def visit_Subscript(self, node):
        self.generic_visit(node)
        if _adds_axes(node):
            return node
        tensor, strides = _text(node.value), []
        pointer = f"{tensor}[0]"
        for dim, part in enumerate(_parts(node), 1):
            if isinstance(part, ast.Slice):
                strides.append(f"{tensor}[{dim}]")
                part = part.lower
            if part is not None:
                pointer += f" + {_text(part)} * {tensor}[{dim}]"
        return _parsed(", ".join([pointer, *strides]))

    def visit_Call(self, node):
        name = ast.unparse(node.func)
        masks = list(self._masks(node.args[0])) if name in ("load", "store") else []
        self.generic_visit(node)
        if name in self.functions:
            node.args = [*map(ast.Name, self.outer), *node.args]
            return node
        args = [_text(it) for it in node.args]
        options = {it.arg: _text(it.value) for it in node.keywords}
        mask = " & ".join(masks + [options.get("mask")] * ("mask" in options))
        match name, args:
            case "load", [pointer]:
                masking = f", {mask}, {options.get('other', 0)}" if mask else ""
                return _parsed(f"tl.load({pointer}{masking})")
            case "store", [pointer, value]:
                return _parsed(f"tl.store({pointer}, {value}, {mask})")
            case "inside", [index, size, _]:
                return _parsed(f"{index} < {size}")
            case "wide", [index]:
                return _parsed(f"tl.cast({index}, tl.int64)")
            case "stride", [tensor, dim]:
                return _parsed(f"{tensor}[{dim} + 1]")
            case "unravel", [rest, _, *extents]:
                coordinates = []
                for extent in reversed(extents):
                    coordinates.insert(0, f"{rest} % {extent}")
                    rest = f"{rest} // {extent}"
                return _parsed(", ".join([rest, *coordinates]))
        return node

    def _masks(self, element):
        return [it for part in _parts(element) for it in self._masks_in(part)]

    def _masks_in(self, node):
        """Of the names anywhere in an index, with the axes that it adds to them."""
        if isinstance(node, ast.Name):
            return [f"{node.id}_ok"] * (f"{node.id}_ok" in self.defined)
        if isinstance(node, ast.Subscript):
            axes = ast.unparse(node).removeprefix(_text(node.value))
            axes = axes.removeprefix(ast.unparse(node.value))
            return [it + axes for it in self._masks_in(node.value)]
        return [
            it for part in ast.iter_child_nodes(node) for it in self._masks_in(part)
        ]


def _parsed(text):
    return ast.parse(text, mode="eval").body
