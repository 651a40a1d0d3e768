"""Which names the script's code uses."""

import dis
import functools
import inspect
import itertools
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from lighthouse_client.integrations._shared.script.source.frames import Body, accesses, holder_of, value_of
from lighthouse_client.integrations._shared.script.source.origins import (
    bases_in_script,
    is_library,
    package_of,
    until_adoption,
)
from lighthouse_client.integrations._shared.script.source.stores import acted_on, stores_in

_ASKING_FOR_WRITER = {
    *("is_main_process", "is_local_main_process", "is_world_process_zero", "is_local_process_zero"),
    *("is_global_zero", "rank_zero_only"),
}
_TRACKERS = {"clearml", "comet_ml", "mlflow", "neptune", "swanlab", "trackio", "wandb"}
_OF_TRACKERS = {"experiment", "log_audio", "log_image", "log_table", "log_text", "log_video"}  # Lightning's loggers.
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class Code:
    """These functions, and those of the script that they may call: by a variable, or as a method of one of `kinds`."""

    def __init__(self, functions: Iterable[FunctionType], kinds: Iterable[type] = ()) -> None:
        self.reads: set[str] = set()
        """The attributes and variables that it loads."""
        self.texts: set[str] = set()
        self.keywords: set[tuple[object, ...]] = set()
        """Among others, the names of each call's keyword arguments."""
        self.makes: set[CodeType] = set()
        """The code of the functions that it defines as it runs."""
        self.packages: set[str] = set()
        """Those that it imports, or whose modules or functions it names."""
        self.sets: set[str] = set()
        """The attributes and global variables that it assigns."""
        self.sets_attributes: set[str] = set()
        self.computes: set[str] = set()
        """Those of them to which it assigns more than a constant."""
        self.builds: set[str] = set()
        """Those that a function loads before it assigns them."""
        self.sets_in: set[str] = set()
        """The containers and objects that it assigns something in."""
        self.acts_on: set[str] = set()
        """The objects whose methods it calls for no result."""
        self.builds_in: set[tuple[str, object]] = set()
        """The entries that a function looks up before it assigns them, by container and key."""
        self.variables: dict[tuple[str, int], Any] = {}
        """The holders of those that it names and that outlast a call: a module's dict, a cell or a loop's frame."""
        self.of_functions: set[tuple[str, int]] = set()
        """Those that a function names, and not only a loop's body."""
        self.kinds = dict.fromkeys(kinds)
        """With the script's classes that it names."""
        self._seen: set[FunctionType] = set()
        self._follow(list(functions))

    @property
    def asks_for_writer(self) -> bool:
        return not self.reads.isdisjoint(_ASKING_FOR_WRITER)

    @property
    def reports_from_writer(self) -> bool:
        """It may write what only the writer's files or trackers get."""
        return self.asks_for_writer or bool(self.reads & _OF_TRACKERS or self.packages & _TRACKERS)

    def add_loop(self, body: Body, variables: Collection[str]) -> None:
        """Of its frame's variables, only these count."""
        self.sets |= body.assigned  # A function may read a global one that is not bound yet.
        self._follow(list(self._read(body.steps, [(name, holder_of(body.frame, name)) for name in sorted(variables)])))

    def add_kinds(self, kinds: Iterable[type]) -> None:
        self.kinds |= dict.fromkeys(kinds)
        self._follow([])

    def _follow(self, waiting: list[FunctionType]) -> None:
        while True:
            waiting += [each for kind in self.kinds for name, each in methods_of(kind) if name in self.reads]
            if not (waiting := [each for each in dict.fromkeys(waiting) if each not in self._seen]):
                return
            self._seen.update(waiting)
            self.keywords.update(each for one in waiting for each in one.__code__.co_consts if type(each) is tuple)
            contents = list(map(_contents, waiting))
            self.of_functions.update((name, id(holder)) for _, found in contents for name, holder in found)
            waiting = [called for each in contents for called in self._read(*each)]

    def _read(self, steps: list[dis.Instruction], found: list[tuple[str, Any]]) -> Iterator[FunctionType]:
        """`found` are the variables, each with its holder."""
        names = [each.argval for each in steps if each.opcode in dis.hasname]
        self._note_names(steps, names, {name for name, _ in found})
        for name, holder in found:
            value = value_of(name, holder)
            if isinstance(value, ModuleType) or inspect.isroutine(value):
                self.packages.add(package_of(getattr(inspect.getmodule(value), "__name__", "")))
            if isinstance(value, ModuleType):
                fields = {} if is_library(value.__name__) else vars(value)
                found += [(each, fields) for each in names if not isinstance(fields.get(each, value), ModuleType)]
            elif isinstance(value, type):
                self.kinds.setdefault(value)
            elif inspect.isfunction(value) and name not in self.sets:
                yield from own_function(value)
            elif value is not None or name in self.sets or not isinstance(holder, dict):
                self.variables[name, id(holder)] = holder
                self.kinds.setdefault(type(value))
                yield from own_function(value)

    def _note_names(self, steps: list[dis.Instruction], names: list[str], variables: set[str]) -> None:
        constants = [each.argval for each in steps if each.opname == "LOAD_CONST"]
        self.makes.update(each for each in constants if isinstance(each, CodeType))
        texts = {each for one in constants for each in _items(one) if isinstance(each, str)}
        reads = set() if {"getattr", "hasattr"}.isdisjoint(names) else set(texts)
        for at, each in enumerate(steps):
            uses = [(each.argval, not each.opname.startswith("STORE"))] if each.opcode in dis.hasname else []
            if each.argval == "grad" and steps[at - 1].argval == "autograd":  # That is no parameter's.
                continue
            for name, is_read in [one for one in found if one[0] in variables] if (found := accesses(each)) else uses:
                if is_read:
                    reads.add(name)
                    continue
                self.sets.add(name)
                self.builds.update(reads & {name})
                if is_attribute := each.opname == "STORE_ATTR":
                    self.sets_attributes.add(name)
                if steps[max(at - 1 - is_attribute, 0)].opname != "LOAD_CONST":
                    self.computes.add(name)
        self.reads |= reads
        self.texts |= texts
        self.packages.update(package_of(each.argval) for each in steps if each.opname == "IMPORT_NAME")
        self.acts_on.update(acted_on(steps))
        for store in stores_in(steps):
            self.sets_in.add(store.holder)
            self.builds_in.update([store[:2]] * store.builds)


@until_adoption
def methods_of(kind: type) -> list[tuple[str, FunctionType]]:
    """Those that the script has written."""
    members = (each for base in bases_in_script(kind) for each in vars(base).items())
    return [(name, each) for name, member in members for each in own_function(member)]


def functions_in(thing: object) -> list[tuple[str, FunctionType]]:
    """The script's, in the object's attributes."""
    return [(name, each) for name, value in getattr(thing, "__dict__", {}).items() for each in own_function(value)]


def hooks_on(module: object) -> list[FunctionType]:
    """The script's, which torch calls in a pass."""
    hooks = [each for name in _HOOKS for each in vars(module)[name].values()]
    parameters = vars(module)["_parameters"].values()
    hooks += [each for one in parameters for each in (getattr(one, "_backward_hooks", None) or {}).values()]
    return [function for each in hooks for function in own_function(each) or own_function(type(each).__call__)]


@until_adoption
def set_by_libraries(kind: type) -> set[str]:
    """The attributes that the methods of its libraries' base classes assign."""
    methods = (each for base in kind.__mro__ if is_library(base.__module__) for each in vars(base).values())
    functions = (inspect.unwrap(each) for each in methods if inspect.isfunction(each))
    pairs = (each for function in functions for each in itertools.pairwise(dis.get_instructions(function)))
    return {store.argval for load, store in pairs if store.opname == "STORE_ATTR" and load.argrepr.endswith("self")}


def own_function(member: Any) -> list[FunctionType]:
    """If it is the script's. A decorator such as `rank_zero_only` counts too."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.partial):
        return own_function(member.func)
    elif isinstance(member, staticmethod | classmethod | MethodType):
        member = member.__func__
    function = inspect.unwrap(member) if inspect.isfunction(member) else None
    if not inspect.isfunction(function) or is_library(function.__module__ or "builtins"):
        return []
    is_guarded = member is not function and not _ASKING_FOR_WRITER.isdisjoint(member.__code__.co_names)
    return [member, function] if is_guarded else [function]


def _contents(function: FunctionType) -> tuple[list[dis.Instruction], list[tuple[str, Any]]]:
    """Its instructions, and its enclosing and global variables."""
    steps = list(_instructions(function.__code__))
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return steps, [*cells, *((each.argval, function.__globals__) for each in steps if each.opname.endswith("_GLOBAL"))]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for each in code.co_consts:
        yield from _instructions(each) if isinstance(each, CodeType) else ()


def _items(constant: object) -> Iterable[object]:
    return constant if isinstance(constant, tuple | frozenset) else [constant]
