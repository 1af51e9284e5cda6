"""Writing a new method's first file."""

import re
import shlex
from importlib.resources import files
from pathlib import Path
from string import Template

from harness.errors import UsageError
from harness.plugin.registry import Registry, check_name


def new_method(name: str, folder: str | Path = ".") -> Path:
    """Writes NAME.py, a plugin that trains and passes the audit as it stands. Returns its path."""
    name = name.removesuffix(".py")
    check_name(name)
    if name in Registry(task=None).methods:
        raise UsageError(f"{name} is already a method; choose another name")
    path = Path(folder) / f"{name}.py"
    words = "".join(word.capitalize() for word in re.findall(r"[A-Za-z0-9]+", name))
    text = Template(files(__name__).joinpath("template.txt").read_text("utf-8")).substitute(
        name=name,
        file=shlex.quote(path.name),
        # With a suffix it cannot hide a name that the file imports.
        class_name=f"{words}Method" if words[0].isalpha() else f"Method{words}",
    )
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    return path
