"""Importing plugin code from captured source: a plugin file, or a snapshot in a run's process."""

import sys
from collections.abc import Mapping
from importlib import invalidate_caches
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from itertools import count
from pathlib import Path
from types import CodeType, ModuleType

from harness.errors import PluginError, UsageError
from harness.plugin.source import SourceCollector, SourceFile, compile_source, format_error

# By module name, each plugin file's source and that of its imports, as they were when it loaded.
loaded_sources: dict[str, SourceCollector] = {}

_helper_files: dict[str, SourceFile] = {}
_plugin_directories: list[str] = []
_load_counter = count()


class SnapshotFinder(MetaPathFinder):
    """In `sys.meta_path`, it imports these modules from the given source and not from the disk."""

    def __init__(self, files: Mapping[str, SourceFile]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        file = self._files.get(name)
        return _create_spec(name, file) if file and file.path.suffix == ".py" else None


class _SnapshotLoader(SourceFileLoader):
    def __init__(self, name: str, file: SourceFile) -> None:
        super().__init__(name, str(file.path))
        self._file = file

    def get_code(self, fullname: str) -> CodeType:
        return compile_source(self._file)


def load_file(path: Path) -> ModuleType:
    """Executes a plugin file as a new module. It can import the files beside it."""
    if not path.is_file() or path.suffix != ".py":
        raise UsageError(f"the plugin {path} is not a Python file")
    _prepare_imports(str(path.parent))
    name = f"gnn_harness_plugin_{next(_load_counter)}"
    # The bytecode cache would miss an edit of a helper within the same second.
    dont_write_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        file = SourceFile(path, path.read_bytes())
        module = sys.modules[name] = module_from_spec(_create_spec(name, file))
        exec(compile_source(file), vars(module))
    except Exception as error:
        raise PluginError(f"{path.name}: {format_error(error, [str(path)])}") from error
    finally:
        sys.dont_write_bytecode = dont_write_bytecode
    sources = loaded_sources[name] = SourceCollector()
    sources.add_file(name, file, package="")
    _helper_files.update({key: helper for key, helper in sources.files.items() if key != name})
    return module


def _create_spec(name: str, file: SourceFile) -> ModuleSpec:
    directories = [str(file.path.parent)] if file.is_package else None
    loader = _SnapshotLoader(name, file)
    spec = spec_from_file_location(
        name, file.path, loader=loader, submodule_search_locations=directories
    )
    assert spec
    return spec


def _prepare_imports(directory: str) -> None:
    """Makes the next plugin file import the current version of its own helper modules."""
    invalidate_caches()
    if directory not in sys.path:
        sys.path.append(directory)
        _plugin_directories.append(directory)
    for other in _plugin_directories:
        if other != directory and other in sys.path:
            sys.path.remove(other)
            sys.path.append(other)

    def is_outdated(name: str, file: SourceFile) -> bool:
        is_shadowed = (
            "." not in name
            and not file.path.is_relative_to(directory)
            and PathFinder.find_spec(name, [directory]) is not None
        )
        content = file.path.read_bytes() if file.path.is_file() else b""
        return is_shadowed or content != file.content

    if any(map(is_outdated, _helper_files, _helper_files.values())):
        for name in _helper_files:  # All of them, since they hold references to each other.
            sys.modules.pop(name, None)
        _helper_files.clear()
