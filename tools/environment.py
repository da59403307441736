"""Sets up `.venv` for the Makefile, a stage at a time: generator, dev, bench.

The generator needs neither torch nor Triton. Later stages borrow those of the Python
that runs this file, if they work, and otherwise install the tested versions.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
TORCH, TRITON = "torch==2.13.0", "triton==3.6.0"
AMD_DRIVER = Path("/dev/kfd")
RUN_TIME = ("numpy", "torch", "triton")
# Needs only those, but asks for `triton` by a name that ROCm's build does not have.
WITHOUT_DEPENDENCIES = "liger-kernel"

# Prints the installed versions as pins, or fails if kernfit cannot use them.
PROBE = """
import torch, triton
def release(module): return tuple(map(int, module.__version__.split(".")[:2]))
assert release(torch) >= (2, 11) and (3, 6) <= release(triton) < (3, 10)
print(f"torch=={torch.__version__.partition('+')[0]}")
print(f"triton=={triton.__version__.partition('+')[0]}")
"""


def ask(python: Path | str, code: str) -> str | None:
    """What this code prints, or None if it fails."""
    if not Path(python).exists():
        return None
    done = subprocess.run([python, "-c", code], capture_output=True, text=True)
    return None if done.returncode else done.stdout.strip()


def install(*arguments: str) -> None:
    print("pip install", *arguments, flush=True)
    command = [
        str(PYTHON),
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-warn-conflicts",
        *arguments,
    ]
    subprocess.run(command, cwd=ROOT, check=True)


def requirements(extra: str | None = None) -> list[str]:
    import tomllib  # only after the check of Python's version

    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    listed = (
        project["optional-dependencies"][extra] if extra else project["dependencies"]
    )
    return [it for it in listed if re.split(r"[^\w-]", it)[0] not in RUN_TIME]


def set_up_generator() -> None:
    if ask(PYTHON, "import pip") is None:
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    # The dev pin of black goes in now: this stage formats the committed output.
    install(*requirements(), *(it for it in requirements("dev") if "black" in it))
    install("--no-deps", "--editable", ".")


def borrow_packages() -> None:
    """Put this Python's packages behind .venv's own.

    `--system-site-packages` would skip them where this Python is itself in a venv.
    """
    site = Path(ask(PYTHON, "import site; print(site.getsitepackages()[0])") or "")
    (site / "borrowed.pth").write_text("".join(f"{it}\n" for it in sys.path[1:]))
    if not (site / "kernfit").is_symlink():  # or a borrowed kernfit would hide this one
        (site / "kernfit").symlink_to(ROOT / "gen")
    print(f"Using the torch and Triton of {sys.executable}")


def succeeds(name: str, *arguments: str) -> bool:
    tool = shutil.which(name)
    return bool(
        tool and not subprocess.run([tool, *arguments], capture_output=True).returncode
    )


def has_gpu() -> bool:
    return succeeds("nvidia-smi", "-L")


def has_amd_gpu() -> bool:
    return AMD_DRIVER.exists() or succeeds("amd-smi", "list")


def set_up_extra(extra: str) -> None:
    if ask(PYTHON, PROBE) is None:
        if ask(sys.executable, PROBE):
            borrow_packages()
        elif has_amd_gpu() and not has_gpu():
            sys.exit(
                "error: this machine has an AMD GPU, which PyPI's torch cannot use; "
                f"install ROCm's torch, 2.11 or later, with {PYTHON} -m pip, and retry"
            )
        else:
            # One at a time: a CUDA build of torch pins the Triton that it was built
            # with, which a GPU keeps.
            install(TORCH)
            if not has_gpu() or ask(PYTHON, "import triton") is None:
                install("--no-deps", TRITON)
    pins = ask(PYTHON, PROBE)
    if pins is None:
        sys.exit(f"error: torch and Triton do not work in {VENV}; remove it and retry")
    (VENV / "pins.txt").write_text(f"{pins}\n")
    listed = requirements(extra)
    bare = [it for it in listed if it.startswith(WITHOUT_DEPENDENCIES)]
    others = (it for it in listed if it not in bare)
    install("--constraint", ".venv/pins.txt", "numpy", *others)
    if bare:
        install("--no-deps", *bare)


def main(stage: str) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"error: kernfit needs Python 3.11 or later; python3 is {sys.version}")
    try:
        set_up_generator() if stage == "generator" else set_up_extra(stage)
    except subprocess.CalledProcessError as problem:
        sys.exit(f"error: set-up failed at: {' '.join(map(str, problem.cmd))}")


if __name__ == "__main__":
    main(sys.argv[1])
