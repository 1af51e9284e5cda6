"""Finding a plugin's own source: by following its imports, and in a traceback."""

import dis
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from itertools import pairwise
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from harness.errors import UsageError
from harness.records.versions import get_builtin_packages

# Code that uses one of these names may load files that no import statement reveals.
_DYNAMIC_LOADERS = {
    *("__import__", "import_module", "exec", "exec_module"),
    *("load_module", "run_module", "run_path"),
}


class SourceFile(NamedTuple):
    path: Path
    content: bytes
    is_package: bool = False


class SourceCollector:
    """The user's modules that some code imports, transitively and also inside functions.

    Attributes:
        files: The modules found so far, by name.
        packages: Installed top-level packages that count as the user's, since they hold a plugin.
        libraries: The other top-level packages that they import, without Python's own.
        is_complete: False once some code may load modules in a way that cannot be followed.
    """

    def __init__(self) -> None:
        self.files: dict[str, SourceFile] = {}
        self.packages: set[str] = set()
        self.libraries: set[str] = set()
        self.is_complete = True

    def is_user_module(self, name: str, path: str | None) -> bool:
        package = name.partition(".")[0]
        if path is None or package in get_builtin_packages():
            return False
        return package in self.packages or not (
            {"site-packages", "dist-packages"}.intersection(Path(path).parts)
            or Path(path).is_relative_to(sysconfig.get_path("stdlib"))
        )

    def add_file(self, name: str, file: SourceFile, package: str) -> None:
        """`package` is the anchor of the file's relative imports."""
        self.files[name] = file
        if file.path.suffix == ".py":
            with suppress(SyntaxError):  # Importing the file will report it, if it is imported.
                self.follow_imports(compile_source(file), package)

    def add_module(self, name: str) -> None:
        """Adds a module and its parent packages, without importing any."""
        parts = name.split(".")
        for count in range(1, len(parts) + 1):
            prefix = ".".join(parts[:count])
            if prefix in self.files:
                continue
            if (spec := self._find_spec(prefix)) is None:
                return
            directories = list(spec.submodule_search_locations or ())
            if spec.has_location:
                origin = spec.origin
            else:  # A namespace package, or a module that is built into Python.
                origin = str(Path(directories[0], "__init__.py")) if directories else None
            if origin is None or not self.is_user_module(prefix, origin):
                self.libraries |= {parts[0]} - sys.stdlib_module_names
                return
            content = Path(origin).read_bytes() if Path(origin).is_file() else b""
            package = prefix if directories else prefix.rpartition(".")[0]
            self.add_file(prefix, SourceFile(Path(origin), content, bool(directories)), package)

    def follow_imports(self, root: CodeType, package: str) -> None:
        for code in walk_code(root):
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            values = [step.argval for step in steps]
            names = []
            for index, step in enumerate(steps):
                if step.opname == "IMPORT_NAME":
                    level, members = values[index - 2 : index]
                    with suppress(ImportError):
                        module = resolve_name("." * level + step.argval, package)
                        names += [module, *(f"{module}.{member}" for member in members or ())]
            edits_path = code.co_name != "<module>" and ("sys", "path") in pairwise(values)
            if edits_path or _DYNAMIC_LOADERS.intersection(code.co_names):
                self.is_complete = False
                names += [value for value in code.co_consts if isinstance(value, str)]
            for name in names:
                self.add_module(name)

    def _find_spec(self, name: str) -> ModuleSpec | None:
        parent_name, _, child = name.rpartition(".")
        if not child.isidentifier() or name == "__main__":
            return None
        if module := sys.modules.get(name):
            return getattr(module, "__spec__", None)
        if not parent_name:
            return find_spec(name)
        parent = self.files[parent_name]
        return PathFinder.find_spec(child, [str(parent.path.parent)]) if parent.is_package else None


def compile_source(file: SourceFile) -> CodeType:
    return compile(file.content, file.path, "exec", dont_inherit=True)


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """`code` and the code of all functions and classes that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)


def get_source_files(plugin: object) -> set[str]:
    """The files in which the methods of a plugin instance were written."""
    frameworks = ("harness", "torch")
    bases = [b for b in type(plugin).__mro__ if b.__module__.partition(".")[0] not in frameworks]
    members = (member for base in bases for member in vars(base).values())
    files = {member.__code__.co_filename for member in members if inspect.isfunction(member)}
    return {file for file in files if Path(file).name not in ("<string>", "dataclasses.py")}


def format_error(error: BaseException, files: Collection[str]) -> str:
    """One line for an error, with the last line in `files` that it passed through."""
    text = " ".join(str(error).split())
    if not isinstance(error, UsageError):
        text = f"{type(error).__name__}: {text}"
    frames = traceback.extract_tb(error.__traceback__)
    if last := next((frame for frame in reversed(frames) if frame.filename in files), None):
        return f"{text} ({Path(last.filename).name}, line {last.lineno})"
    return text
