"""A snapshot of the code and the values that plugin classes depend on, and its digest.

Built-in plugins are covered by the results version.
"""

import copyreg
import dis
import hashlib
import inspect
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, Literal

import torch

from harness.plugin.files import loaded_sources
from harness.plugin.source import SourceCollector, SourceFile, compile_source, walk_code
from harness.records.versions import compute_source_digest, get_builtin_packages
from harness.sweep.external_inputs import describe_libraries, describe_reads

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_SEQUENCES = (tuple, list, set, frozenset)
# What `register` sets. A release that adds one must not invalidate the users' saved models.
_REGISTERED_ATTRIBUTES = ("name", "roles", "_tasks")

# Each imported module's spec and source when it was first captured. A reload replaces the spec.
_first_seen: dict[str, tuple[object, bytes]] = {}


@dataclass(frozen=True)
class PluginCode:
    """What a run's process needs to execute the same plugin code as its caller.

    Attributes:
        digest: Empty for built-in plugins.
        files: The user's modules, by name.
        values: The caller's values of their constants, by ("module:class", name). A script may
            have assigned to them.
        nonce: Random if something could not be hashed, so that no stored result matches.
        external_inputs: The state of the libraries, files and environment variables that it uses.
            It is no part of `digest`, so a saved model outlives a library's upgrade.
    """

    digest: str = ""
    files: dict[str, SourceFile] = field(default_factory=dict, repr=False)
    values: dict[tuple[str, str], Any] = field(default_factory=dict, repr=False)
    nonce: str = ""
    external_inputs: str = field(default="", repr=False)

    @cached_property
    def source_digest(self) -> str:
        """The key of records and audit verdicts."""
        return compute_source_digest(self.digest + self.nonce + self.external_inputs)


def capture_plugin_code(*classes: type) -> PluginCode:
    """For the classes of one run: its method's and its layer's."""
    plugins = [cls for cls in classes if _get_package(cls) not in get_builtin_packages()]
    if not plugins:
        return PluginCode()
    hasher = _Hasher(plugins, hashes_constants=True)
    outdated = [name for name, file in hasher.sources.files.items() if _is_outdated(name, file)]
    if outdated:
        # The run imports the edited files, so the constants in memory no longer apply.
        hasher = _Hasher(plugins, hashes_constants=False)
    files = hasher.sources.files
    hasher.update(sorted((file.path.name, file.content) for file in files.values()))
    nonce = "" if hasher.sources.is_complete else uuid.uuid4().hex
    digest = hasher.hash.hexdigest()[:24]
    return PluginCode(digest, files, hasher.values, nonce, hasher.describe_external_inputs())


def create_capture_cache() -> Callable[..., PluginCode]:
    """`capture_plugin_code` for one command, within which each plugin keeps one digest."""
    return cache(capture_plugin_code)


class _Hasher:
    """Hashes what is reachable from some classes through attributes, globals and closures.

    Where `by_value` is true, cloudpickle sends the object to the run, so all of its state counts.
    Elsewhere the run rebuilds the object from source, and only constants count besides that.
    """

    def __init__(self, classes: list[type], hashes_constants: bool) -> None:
        self.hash = hashlib.sha256()
        self.sources = SourceCollector()
        self.values: dict[tuple[str, str], Any] = {}
        self._hashes_constants = hashes_constants
        self._visited: dict[int, tuple[int, object]] = {}
        self._script_code: set[CodeType] = set()
        self._reachable_code: list[CodeType] = []
        self._strings: set[str] = set()
        for base in (base for cls in classes for base in cls.__mro__):
            if base in classes or any(_get_package(b) == "harness" for b in base.__mro__):
                self.sources.packages.add(_get_package(base))
        try:
            for cls in classes:
                self._visit(cls, by_value=True)
        except Exception:  # The objects' own pickling code runs here.
            self.sources.is_complete = False

    def update(self, *parts: object) -> None:
        self.hash.update(ascii(parts).encode())

    def describe_external_inputs(self) -> str:
        """Return their digest, or "" if there are none."""
        module_code: list[CodeType] = []
        for name, file in self.sources.files.items():
            if name != "__main__" and file.path.suffix == ".py":  # A script's values are hashed.
                with suppress(SyntaxError):
                    module_code += walk_code(compile_source(file))
        # The bodies of modules and classes always run. Only functions have this flag.
        bodies = [code for code in module_code if not code.co_flags & inspect.CO_OPTIMIZED]
        reads = describe_reads([*self._reachable_code, *bodies], module_code, self._strings)
        parts = describe_libraries(self.sources.libraries) + reads
        return hashlib.sha256(ascii(parts).encode()).hexdigest() if parts else ""

    def _visit(self, value: Any, by_value: bool) -> None:
        if isinstance(value, str | Path):
            self._strings.add(str(value))
        if type(value) in _SCALARS:
            self.hash.update(value if type(value) is bytes else b"")
            self.update(len(value) if type(value) is bytes else value)
        elif type(value) in (*_SEQUENCES, dict, MappingProxyType):
            self.update(type(value).__name__, len(value))
            items = value.items() if isinstance(value, Mapping) else value
            for item in sorted(items, key=repr) if isinstance(value, set | frozenset) else items:
                self._visit(item, by_value)
        elif id(value) in self._visited:
            self.update("reference", self._visited[id(value)][0])
        else:
            self._visited[id(value)] = len(self._visited), value
            self._visit_object(value, by_value)

    def _visit_object(self, value: Any, by_value: bool) -> None:
        if isinstance(value, ModuleType):
            self._add_module(value.__name__)
            self.update(value.__name__)
        elif isinstance(value, type):
            self._visit_class(value, by_value)
        elif isinstance(value, FunctionType):
            self._visit_function(value, by_value)
        elif wrapped := _get_wrapped_functions(value):
            self._visit([type(value), *wrapped], by_value)
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            # A tensor's pickle contains its address.
            content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            self._visit([str(value.dtype), list(value.shape), content.tobytes()], by_value)
        else:
            reducer = copyreg.dispatch_table.get(type(value))
            state = reducer(value) if reducer else value.__reduce_ex__(4)
            if not isinstance(state, str):  # A string is the name of a global.
                state = [list(part) if isinstance(part, Iterator) else part for part in state]
            self._visit(state, by_value)

    def _visit_class(self, cls: type, by_value: bool) -> None:
        origin = self._add_module(cls.__module__)
        self.update(_get_package(cls) if origin == "library" else "", cls.__qualname__)
        if origin != "library":
            by_value = origin == "script" or (by_value and "<" in cls.__qualname__)
            self._visit(cls.__bases__, by_value)
            members = {name: value for name, value in vars(cls).items() if _is_authored(cls, name)}
            self._visit_members(f"{cls.__module__}:{cls.__qualname__}", members, by_value)

    def _visit_function(self, function: FunctionType, by_value: bool) -> None:
        code, namespace = function.__code__, function.__globals__
        module = namespace.get("__name__", "__main__")
        origin = self._add_module(module)
        self.update(module.partition(".")[0] if origin == "library" else "", code.co_qualname)
        closure = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not assigned yet.
                closure[name] = cell.cell_contents
        by_value = origin == "script" or (by_value and "<" in code.co_qualname)
        if origin == "library":  # A decorator's closure holds the user's function.
            self._visit_members("", closure, by_value and not hasattr(function, "__wrapped__"))
            return
        self._reachable_code += walk_code(code)
        if origin == "script" and code not in self._script_code:  # As in a notebook.
            self.sources.follow_imports(code, package="")
            for part in walk_code(code):
                constants = [value for value in part.co_consts if not isinstance(value, CodeType)]
                self.update(part.co_code, part.co_names, part.co_varnames, part.co_exceptiontable)
                self._visit(constants, by_value)
        defaults = {"*": function.__defaults__, "**": function.__kwdefaults__}
        self._visit_members("", closure | defaults | vars(function), by_value)
        steps = [step for part in walk_code(code) for step in dis.get_instructions(part)]
        names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        read = {name: namespace[name] for name in names if name in namespace}
        self._visit_members(f"{module}:", read, by_value)
        attributes = {name for part in walk_code(code) for name in part.co_names}
        for _, value in sorted(read.items()):
            if isinstance(value, ModuleType) and self._add_module(value.__name__) == "module":
                members = {name: vars(value)[name] for name in attributes & vars(value).keys()}
                self._visit_members(f"{value.__name__}:", members, by_value=False)

    def _visit_members(self, owner: str, members: Mapping[str, Any], by_value: bool) -> None:
        for name, value in sorted(members.items()):
            if type(value) in (*_SEQUENCES, dict) and not value:
                continue  # It may be a cache, and must hash alike once it holds tensors.
            is_constant = self._hashes_constants and _is_constant(value)
            if by_value or is_constant or _is_code(value):
                self.update(name)
                self._visit(value, by_value)
                is_assigned = is_constant or getattr(value, "__module__", None) == "__main__"
                if is_assigned and not by_value and owner and "<" not in owner:
                    self.values[owner, name] = value

    def _add_module(self, name: str) -> Literal["script", "module", "library"]:
        """Collects the module's source if it is the user's, and tells how it reaches the run."""
        module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
        path = getattr(module, "__file__", None)
        if name == "__main__" or not (path or getattr(module, "__spec__", None)):
            if path and name not in self.sources.files and Path(path).is_file():
                script = SourceFile(Path(path), Path(path).read_bytes())
                self.sources.add_file(name, script, getattr(module, "__package__", None) or "")
                with suppress(SyntaxError):
                    self._script_code.update(walk_code(compile_source(script)))
            return "script"
        if loaded := loaded_sources.get(name):
            self.sources.files |= loaded.files
            self.sources.libraries |= loaded.libraries
            self.sources.is_complete &= loaded.is_complete
        self.sources.add_module(name)
        return "module" if name in self.sources.files else "library"


def _get_package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _get_wrapped_functions(value: Any) -> list[Any]:
    """The functions behind a descriptor, a cache or a compiled function."""
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    is_wrapper = callable(value) or isinstance(value, classmethod)
    return [value.__wrapped__] if is_wrapper and hasattr(value, "__wrapped__") else []


def _is_code(value: Any) -> bool:
    return isinstance(value, type | FunctionType | ModuleType) or any(_get_wrapped_functions(value))


def _is_constant(value: Any) -> bool:
    """A scalar, or a container of constants."""
    if type(value) in (*_SEQUENCES, dict):
        items = value.items() if isinstance(value, dict) else value
        return all(map(_is_constant, items))
    return type(value) in _SCALARS


def _is_authored(cls: type, name: str) -> bool:
    """Whether the class's author wrote this member, and no library generated it."""
    member = vars(cls)[name]
    is_function = inspect.isfunction(member)
    if name.startswith(("__", "_abc_")):  # Python and @dataclass add most of these.
        origin = member.__code__.co_qualname if is_function else ""
        return origin.endswith(f".{name}") and "__create_fn__" not in origin
    if is_function:  # PyG's MessagePassing adds methods to a class when it is first instantiated.
        is_generated = str(member.__module__).startswith(f"{cls.__module__}_{cls.__name__}_")
        return not (is_generated or name.startswith(("_orig_", "_jinja_")))
    return not (inspect.ismemberdescriptor(member) or name in _REGISTERED_ATTRIBUTES)


def _is_outdated(name: str, file: SourceFile) -> bool:
    """Whether the module's file was edited after this process imported it."""
    if name == "__main__" or (spec := getattr(sys.modules.get(name), "__spec__", None)) is None:
        return False
    if name not in _first_seen or _first_seen[name][0] is not spec:
        _first_seen[name] = spec, file.content
    return _first_seen[name][1] != file.content
