"""The `kernfit` command. Commands that need torch import it only when they run."""

import sys
from collections import Counter
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from kernfit.bench import command as benching
from kernfit.capture import command as capturing
from kernfit.config import listing
from kernfit.config.reader import load_config
from kernfit.config.spelling import lookup, named
from kernfit.config.targets import TARGETS
from kernfit.console import errors, show, warn
from kernfit.emit import writer
from kernfit.emit.package import build_package
from kernfit.errors import UserError
from kernfit.family.loading import load_families
from kernfit.files import clear_project
from kernfit.harness.jobs import find_jobs
from kernfit.scaffold import command as scaffold
from kernfit.scaffold.models import ENGINES, add_model, deployment_in
from kernfit.tune import command as tuning
from kernfit.verify import command as verifying

app = typer.Typer(
    help="Write Triton kernels cut to fit your tensors.",
    epilog="Exit status: 0 fine, 1 a check failed, 2 wrong usage or config.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

DEFAULT = Path("kernels.toml")
ConfigPath = Annotated[Path, typer.Option("--config", help="The config file.")]
Out = Annotated[
    Path | None,
    typer.Option("--out", help="The package's folder. [default: the config's `out`]"),
]
Families = Annotated[
    list[str] | None,
    typer.Argument(metavar="[FAMILY]...", help="Only these. [default: all]"),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def _show_version(asked: bool) -> None:
    if asked:
        show(f"kernfit {metadata.version('kernfit')}")
        raise typer.Exit


Version = typer.Option(
    "--version",
    callback=_show_version,
    is_eager=True,
    help="Show the version and exit.",
)


@app.callback()
def options(version: Annotated[bool, Version] = False) -> None:
    pass


@app.command()
def init(
    config: ConfigPath = DEFAULT,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_FOLDER",
            help="Add the entries for this transformers model, from its config.json.",
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            help="What --model runs in. [default: as its config says, or any]"
        ),
    ] = None,
    revision: Annotated[
        str | None,
        typer.Option(help="A branch, tag or commit of --model on Hugging Face."),
    ] = None,
    like: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL_TYPE",
            help="Read --model's config as that of this architecture.",
        ),
    ] = None,
    drafts: Annotated[
        bool,
        typer.Option(
            "--drafts", help="Add an entry for transformers' speculative decoding too."
        ),
    ] = False,
    engine: Annotated[
        str | None,
        typer.Option(
            metavar="|".join(ENGINES),
            help="What serves --model. [default: transformers]",
        ),
    ] = None,
    tensor_parallel: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="The ranks that --engine shards it over. [default: 1]",
        ),
    ] = None,
) -> None:
    """Write a starter config, which requests nothing yet or all that a model needs."""
    if tensor_parallel is not None and engine is None:
        raise UserError("--tensor-parallel is given; expected --engine too")
    if model is not None:
        served = None if engine is None else deployment_in(engine, tensor_parallel or 1)
        added, wanted = add_model(config, model, dtype, served, revision, like, drafts)
        show(f"{config}: {added} entries added, {wanted - added} there already")
        if served:
            show("After `kernfit gen`, set KERNFIT_KERNELS to your package's name")
        else:
            show("After `kernfit gen`, pass the model to your package's `accelerate`")
        return
    others = {"dtype": dtype, "revision": revision, "like": like, "engine": engine}
    for name, value in (others | {"drafts": drafts or None}).items():
        if value is not None:
            raise UserError(f"--{name} is given; expected --model too")
    scaffold.write_config(config)
    show(f"wrote {config}; `kernfit capture SCRIPT` adds entries to it")


@app.command()
def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The operation's name.")],
    config: ConfigPath = DEFAULT,
) -> None:
    """Write a working family into templates/NAME, and request one variant of it."""
    folder = scaffold.write_family(name, config)
    show(f"wrote {folder}, and added [[{name}]] to {config}")
    show(f"Next: `kernfit gen`, then `kernfit verify {name}`")


@app.command()
def gen(
    config: ConfigPath = DEFAULT,
    out: Out = None,
    check: Annotated[
        bool, typer.Option("--check", help="Say what differs; write nothing.")
    ] = False,
) -> None:
    """Write the package that the config requests."""
    loaded = load_config(config)
    out = out or loaded.out
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file; expected a folder for the package")
    if not check:
        clear_project(config, loaded.out, out)
    warnings = list(loaded.warnings)
    differences = writer.compare(build_package(replace(loaded, out=out), warnings), out)
    for warning in warnings:
        warn(warning)
    summary = f"{out}: {len(loaded.select())} variants"
    if check:
        for it in differences:
            show(f"{it.state}: {it.path}")
        show(
            f"{summary}, "
            + ("not up to date; run `kernfit gen`" if differences else "up to date")
        )
        raise typer.Exit(bool(differences))
    copies = writer.apply(differences, out)
    for it in differences:
        if it.path in copies:
            how = it.state.removeprefix(f"{writer.ORPHANED} and ")
            now = "rewritten" if it.text else "removed"
            warn(
                f"{it.path} was {how}, and is now {now}; a copy is in {copies[it.path]}"
            )
    written = Counter(it.text is not None for it in differences)
    show(f"{summary}; {written[True]} files written, {written[False]} removed")


@app.command("list")
def list_variants(
    config: ConfigPath = DEFAULT,
    axes: Annotated[
        str | None,
        typer.Option("--axes", metavar="FAMILY", help="Show what an entry can set."),
    ] = None,
) -> None:
    """List the variants in dispatch order."""
    if axes is None:
        show(listing.variants_table(load_config(config)))
    else:
        source = lookup(axes, load_families(config.parent), "family")
        show(f"[[{source.name}]]: {source.spec.doc}\n")
        show(listing.axes_table(source))


@app.command()
def verify(
    families: Families = None,
    config: ConfigPath = DEFAULT,
    out: Out = None,
    compile_too: Annotated[
        bool, typer.Option("--compile", help="Also compile for the config's targets.")
    ] = False,
    compile_only: Annotated[
        bool, typer.Option("--compile-only", help="Compile, and run nothing.")
    ] = False,
    target: Annotated[
        list[str] | None,
        typer.Option(help="Compile for this target instead; repeatable."),
    ] = None,
    every: Annotated[
        int,
        typer.Option(
            min=1,
            metavar="N",
            help="Compile the generic variants and one in N of the rest.",
        ),
    ] = 1,
    as_json: Json = False,
    cases: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Compile one in N of a generic variant's dtypes and flags.",
        ),
    ] = None,
    once: Annotated[
        bool, typer.Option("--once", help="Compile each kernel for one call only.")
    ] = False,
) -> None:
    """Check the written variants' values, memory accesses and guards."""
    jobs = find_jobs(config, out, families or ())
    targets = [named(it, TARGETS, "target") for it in target or ()]
    if compile_too or compile_only:
        targets = targets or list(load_config(config).targets)
    compiling = verifying.compile_jobs(jobs, targets, every, cases, once)
    raise typer.Exit(
        not verifying.verify([] if compile_only else jobs, compiling, as_json)
    )


@app.command(context_settings={"allow_interspersed_args": False})
def capture(
    script: Annotated[
        Path, typer.Argument(metavar="SCRIPT", help="A Python script, or any command.")
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ARG]...", help="All that follows is the script's."),
    ] = None,
    config: ConfigPath = DEFAULT,
    module: Annotated[
        bool, typer.Option("-m", help="SCRIPT is a module, as for `python -m`.")
    ] = False,
) -> None:
    """Run a script, a module or a command, and add entries cut for the calls that it makes."""
    clear_project(config)
    raise typer.Exit(not capturing.capture(config, script, arguments or (), module))


@app.command()
def tune(
    families: Families = None,
    config: ConfigPath = DEFAULT,
    budget: Annotated[
        float | None,
        typer.Option(
            min=1, metavar="SECONDS", help="Stop by then; the next run resumes."
        ),
    ] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Also search where a record is finished.")
    ] = False,
) -> None:
    """Search knobs on this GPU, and write tuning records."""
    raise typer.Exit(
        not tuning.tune(load_config(config), families or (), budget, again)
    )


@app.command()
def bench(
    families: Families = None,
    config: ConfigPath = DEFAULT,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Time each written variant beside the generic one and PyTorch."""
    raise typer.Exit(
        not benching.bench(find_jobs(config, out, families or ()), as_json)
    )


def main() -> None:
    try:
        app(prog_name="kernfit")
    except (UserError, OSError) as problem:
        errors().print(f"error: {problem}", soft_wrap=True)
        sys.exit(2)
