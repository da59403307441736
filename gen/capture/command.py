"""`kernfit capture`: runs a program, and adds entries for the calls that it made."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kernfit.capture.kinds import Call, Kind, kinds_of, named
from kernfit.capture.programs import Program, find_program
from kernfit.config import appending
from kernfit.config.reader import Config
from kernfit.console import show, warn
from kernfit.errors import UserError, quoted
from kernfit.family.reading import MOST_BYTES
from kernfit.files import editing


def capture(
    path: Path, script: Path, arguments: Sequence[str], module: bool = False
) -> bool:
    """Says whether the script ran to its end, and every call has an entry.

    `script` may also name a command, or with `module` a module.
    """
    program = find_program(script, arguments, module)
    config = appending.current_config(path)  # a mistake there should not cost a run
    with tempfile.TemporaryDirectory(prefix="kernfit-capture-") as folder:
        with _running(program, Path(folder)) as failure:
            kinds, complete = _kinds(config, _read_logs(Path(folder)))
            config, added = _add(path, kinds, program.stem)
    for kind in added:
        also = ", and its gradients" * (len(kind.variants) > 1)
        show(f"added {kind.variants[0].label}{also}")
    if kinds:
        show(f"{path}: {len(added)} added, {len(kinds) - len(added)} there already")
        show(f"After `kernfit gen`, use:\n    {_import_line(config, program.root)}")
    elif complete:
        warn(
            f"{program.name} called no operation of kernfit.ops or a generated package"
        )
    if failure:
        warn(f"{program.name} {failure}; the calls until then are kept")
    return complete and not failure


@contextlib.contextmanager
def _running(program: Program, logs: Path) -> Iterator[str]:
    """Runs the script and yields how it failed, if it did.

    Until the block ends, Ctrl-C and termination stop the script and not this process.
    """
    environment = os.environ | {"KERNFIT_CAPTURE": str(logs)}
    environment.pop("KERNFIT_STRICT", None)
    child: subprocess.Popen[bytes] | None = None
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        if child and (number != signal.SIGINT or not _in_foreground()):
            child.send_signal(number)

    with _handling(pass_on):
        try:
            child = subprocess.Popen(program.command, env=environment)
        except FileNotFoundError:
            raise UserError(
                f"{program.name}: the program that its #! line names is missing, "
                "or that line ends as on Windows"
            ) from None
        if received:
            child.send_signal(received[0])
        status = child.wait()
        if received:
            yield "was interrupted"
        elif status < 0:
            yield f"was killed by signal {-status}"
        else:
            yield f"exited with status {status}" if status else ""


@contextlib.contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    heard = [it for it in numbers if signal.getsignal(it) != signal.SIG_IGN]
    previous = {it: signal.signal(it, handler) for it in heard}
    try:
        yield
    finally:
        for number, it in previous.items():
            signal.signal(number, it)


def _in_foreground() -> bool:
    """If so, the terminal has sent Ctrl-C to the script too."""
    for stream in range(3):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(stream) == os.getpgrp()
    return False


def _read_logs(folder: Path) -> dict[str, list[Call]]:
    calls: dict[str, list[Call]] = {}
    lines: set[bytes] = set()
    for log in folder.iterdir():
        # A long run repeats itself, so a log may be larger than memory.
        with log.open("rb") as file:
            lines.update(iter(functools.partial(file.readline, MOST_BYTES), b""))
    for line in lines:
        # A process may have been killed in mid-line.
        with contextlib.suppress(ValueError, RecursionError):
            operation, facts = json.loads(line)
            family = operation.removesuffix("_backward")
            calls.setdefault(family, []).append(Call(facts, family != operation))
    return calls


def _kinds(config: Config, calls: dict[str, list[Call]]) -> tuple[list[Kind], bool]:
    """The kinds of call, and whether those are all."""
    sources = {it.name: it for it in config.sources}
    kinds: list[Kind] = []
    complete = True
    for family in sorted(calls):
        try:
            if family not in sources:
                raise UserError(f"no family {quoted(family)} beside {config.path}")
            kinds.extend(kinds_of(sources[family], calls[family]))
        except (UserError, KeyError) as problem:
            warn(
                f"calls of {family} are left out: {problem}. "
                "Was the script's package generated from other templates?"
            )
            complete = False
    return kinds, complete


def _add(path: Path, kinds: Sequence[Kind], stem: str) -> tuple[Config, list[Kind]]:
    """The config is read again, as it may have been edited while the script ran."""
    new = list(kinds)
    try:
        with editing(path):
            config = appending.current_config(path)
            new = named([it for it in kinds if not it.is_in(config)], stem, config)
            if new or not path.exists():
                appending.append(path, [(it.source.name, it.table) for it in new])
    except (UserError, OSError):
        warn(f"{path} is unchanged; the entries for it follow")
        for kind in new:
            show(appending.entry_text(kind.source.name, kind.table))
        raise
    return config, new


def _import_line(config: Config, start: Path) -> str:
    out = config.out.resolve()
    root = out.parent
    while (root / "__init__.py").is_file() and root not in (start, root.parent):
        root = root.parent
    if start in root.parents and "src" not in root.relative_to(start).parts:
        root = start
    parts = out.relative_to(root).parts
    if not all(it.isidentifier() for it in parts):
        return f"ops from {out}, once `out` is a name that Python can import"
    where = "" if root == start else f"  # with {root} on Python's path"
    return f"from {'.'.join(parts)} import ops{where}"
