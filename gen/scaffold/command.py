"""`kernfit init` and `kernfit new`: files to start from, never written over others."""

import os
import shutil
from pathlib import Path

from kernfit.config import appending
from kernfit.errors import UserError
from kernfit.family.loading import check_name
from kernfit.files import editing

STARTER_FAMILY = Path(__file__).with_name("starter")
FILES = ("family.py", "kernels.py.jinja", "reference.py")
FIRST_ENTRY: appending.Table = {("dtype",): "fp32", ("cols",): 256}


def write_config(path: Path) -> None:
    if os.path.lexists(path):
        raise UserError(f"{path} exists already, and is left as it is")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(appending.STARTER)


def write_family(name: str, config: Path) -> Path:
    """The family's folder and an entry for it, or neither."""
    check_name(name)
    folder = config.parent / "templates" / name
    if os.path.lexists(folder):
        raise UserError(f"{folder} exists already, and is left as it is")
    if any(it.name == name for it in appending.current_config(config).sources):
        raise UserError(f"{name} is a built-in family; choose another name")
    folder.mkdir(parents=True)
    try:
        for file in FILES:
            shutil.copyfile(STARTER_FAMILY / file, folder / file)
        with editing(config):
            appending.append(config, [(name, FIRST_ENTRY)])
    except BaseException:
        shutil.rmtree(folder)
        raise
    return folder
