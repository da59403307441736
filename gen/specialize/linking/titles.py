"""Names for the forms that one function of a template takes in a module.

Each gets the words that tell it from the others: `dot_split`, `load_block_q`.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence

from kernfit.specialize.kinds.spelling import bare
from kernfit.specialize.nodes import ElementType, callee, mentions, parts, spelling

Functions = Mapping[str, ast.FunctionDef]


def constant_words(arguments: Mapping[str, ast.expr]) -> list[str]:
    """For the arguments that were folded into a function."""
    words = []
    for key, it in arguments.items():
        match getattr(bare(it), "value", None):
            case bool(value):
                words += [key] * (value and not key.endswith("_ok"))
            case int(value):
                words.append(f"{key}{value}".replace("-", "_minus"))
            case str(value) | ElementType(value):
                words.append(value)
    return [it.lower() for it in words if it.isascii() and it.isidentifier()]


def titles(functions: Functions, constants: Mapping[str, list[str]]) -> dict[str, str]:
    """By identifier. Forms that no word tells apart get the same title."""
    forms: dict[str, list[str]] = {}
    for identifier, it in functions.items():
        forms.setdefault(it.name, []).append(identifier)
    found: dict[str, str] = {}
    for title, alike in forms.items():
        traits = {
            it: _traits(it, functions, constants.get(it, [])) if alike[1:] else []
            for it in alike
        }
        found |= dict(_told_apart(title, traits))
    return found


def _traits(
    identifier: str, functions: Functions, constants: Sequence[str]
) -> list[tuple[int, str]]:
    """Words for a form, each with its rank: the lowest says most."""
    function = functions[identifier]
    callers = [it for it in functions.values() if identifier in mentions(it)]
    parameters = [it.arg for it in function.args.args]
    tensors = [it.partition("_stride_")[0] for it in parameters if "_stride_" in it]
    arguments = [
        spelling(it.id)
        for caller in callers
        for node in _calls(caller, identifier)
        for it in node.args
        if isinstance(it, ast.Name) and it.id not in functions
    ]
    only_caller = callers if len({it.name for it in callers}) == 1 else []
    ranked = [
        [it for it in constants if not it[-1].isdigit() or "float" in it],
        ["masked"] * any(it.endswith("_ok") for it in parameters),
        [f"of_{it}" for it in [*tensors, *parameters[:1]]],
        [
            f"with_{it}"
            for it in parameters
            if len(it) > 2 and it.islower() and "_stride_" not in it
        ],
        constants,
        [f"in_{it.name}" for it in only_caller if it.name != "launch"],
        [f"of_{it}" for it in arguments],
        [f"with_{functions[it].name}" for it in mentions(function) if it in functions],
        [f"with_{it}" for it in parameters],
        [f"with_{it[3:]}" for it in map(callee, ast.walk(function)) if it[:3] == "tl."],
        [f"in_{functions[it].name}" for it in _reaching(identifier, functions)],
    ]
    return [(rank, it) for rank, words in enumerate(ranked) for it in words]


def _reaching(identifier: str, functions: Functions) -> list[str]:
    """Its callers, then theirs, and so on."""
    found = [identifier]
    for called in found:  # which grows on the way
        found += [
            k
            for k, it in functions.items()
            if k not in found and called in mentions(it)
        ]
    return found[1:]


def _calls(node: ast.AST, identifier: str) -> Iterator[ast.Call]:
    """Those that call or launch this function."""
    if isinstance(node, ast.Call):
        if identifier in (getattr(it, "id", "") for it in [node.func, *node.args[:1]]):
            yield node
    for it in parts(node):
        if identifier in mentions(it):
            yield from _calls(it, identifier)


def _told_apart(
    title: str, traits: Mapping[str, list[tuple[int, str]]]
) -> Iterator[tuple[str, str]]:
    """Splits the forms by the best word that only some have, and each part again."""
    everything = [it for each in traits.values() for it in each]
    telling = [
        it for it in everything if not all(it in each for each in traits.values())
    ]
    if not telling:
        yield from ((it, title) for it in traits)
        return
    best = min(telling, key=lambda it: it[0])
    for name, has in ((f"{title}_{best[1]}", True), (title, False)):
        yield from _told_apart(
            name, {k: it for k, it in traits.items() if (best in it) == has}
        )
