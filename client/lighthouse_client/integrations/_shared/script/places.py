"""Where a script keeps state: in attributes of its modules, trainer and callbacks, and in the variables they name.

A place is a path: the name of such an owner, an attribute, and then the keys that lead into its value.
"""

import contextlib
import copy
import functools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from io import IOBase
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lighthouse_client.integrations._shared.script.source import code
from lighthouse_client.integrations._shared.script.source.code import Code
from lighthouse_client.integrations._shared.script.source.frames import Body
from lighthouse_client.integrations._shared.script.source.origins import (
    adopt_caller,
    is_from_the_script,
    is_of_frameworks,
)
from lighthouse_client.integrations._shared.script.source.stores import ANY_KEY
from lighthouse_client.integrations._shared.script.source.variables import Variables
from lighthouse_client.integrations._shared.script.values.kinds import (
    GENERATORS,
    NAMESPACES,
    SCALARS,
    box_of,
    is_metric,
)
from lighthouse_client.integrations._shared.script.values.marks import Opaque, Reader
from lighthouse_client.training.state.tree import Path

ABSENT: Any = object()
BUFFERS, VARIABLES = "_buffers", "variable"

# With that flag, transformers notes that it has put its hooks on the model, which each process must do for itself.
_OF_EVERY_MODULE = {*vars(torch.nn.Module()), "_output_capturing_hooks_installed"} - {"training"}
_OF_ADALORA = ("ipt", "exp_avg_ipt", "exp_avg_unc", "rank_pattern")
_SET_BY_DATASETS = {"set_epoch": "_epoch", "set_transform": "_format_kwargs"}  # By the methods of Hugging Face's.
_IN_A_PASS = {
    *("forward", "training_step", "compute_loss", "compute_loss_func"),
    *("backward", "on_before_backward", "on_after_backward"),
}
_LOADS_DATA = ("collator", "dataloader", "sampler")  # Each member does that for its own batches.


class Owner(NamedTuple):
    thing: Any
    fields: MutableMapping[str, Any]
    passed_over: Collection[str]
    is_the_scripts: bool
    only: Collection[str] | None = None
    """These are the job's state, and the other attributes are not."""

    def keeps(self, key: str, value: Any) -> bool:
        """Frameworks keep their books in other attributes. FSDP2's have two underscores, and methods are replaced."""
        if self.only is not None:
            return key in self.only
        is_value = type(value) in SCALARS or type(value) is torch.Tensor
        if key in self.passed_over or not (self.is_the_scripts or is_value or not is_of_frameworks(type(self.thing))):
            return False
        return self.thing is None or not (key.startswith("__") or callable(getattr(type(self.thing), key, None)))

    def items(self) -> list[tuple[str, Any]]:
        keys = sorted(self.fields.keys() - self.passed_over)
        return [(key, value) for key in keys if self.keeps(key, value := self.fields[key])]

    @property
    def is_module(self) -> bool:
        return isinstance(self.thing, torch.nn.Module)


class Places:
    """`models` and `others` go by name. `passed_over` are the framework's attributes of a module.

    `settings` are objects of a library whose numbers the script may change, as it may those of a module's `config`.
    `loops` are the script's own, with the variables that they carry, and `functions` run between their steps.
    `known` objects are looked after elsewhere.
    """

    def __init__(
        self,
        models: Mapping[str, torch.nn.Module],
        others: Mapping[str, Any],
        passed_over: Collection[str] = (),
        has_own_books: Callable[[object], bool] = lambda module: False,
        settings: Mapping[str, Owner] | None = None,
        *,
        loops: Collection[tuple[Body, Collection[str]]] = (),
        functions: Collection[Any] = (),
        known: Collection[object] = (),
    ) -> None:
        adopt_caller(models.values(), others.values())
        self.kept_elsewhere: Callable[[], Collection[Path]] = tuple
        self.has_own_loop, self._known = bool(loops), known  # They must outlive their ids in the reader.
        self.advice = "only under `if accelerator.sync_gradients:`" if loops else "in a hook that runs after the step"
        """Where the script may change its state."""
        self.models, passed_over = models, {*_OF_EVERY_MODULE, *passed_over}
        modules = [each for name, model in models.items() for each in model.named_modules(prefix=name)]
        self.reader = Reader({*(id(each) for _, each in (*modules, *others.items())), *map(id, known)})
        self.owners = {
            name: Owner(each, vars(each), passed_over, is_from_the_script(each) or is_metric(each))
            for name, each in {id(each): (name, each) for name, each in reversed(modules)}.values()
            # LongRoPE picks its frequencies anew for each batch.
            if not (has_own_books(each) or vars(each).get("rope_type") == "longrope")
        }
        own_modules = [each.thing for each in self.owners.values() if each.is_the_scripts]
        for name, each in others.items():
            if (is_from_the_script(each) or isinstance(each, NAMESPACES)) and hasattr(each, "__dict__"):
                self.owners[name] = Owner(each, vars(each), code.set_by_libraries(each.__class__), True)
        configs = {f"{name}.config": vars(each).get("config") for name, each in reversed(modules)}
        for name, each in {id(each): (name, each) for name, each in configs.items()}.values():
            if hasattr(each, "__dict__") and not self.reader.is_open(each):
                self.owners[name] = Owner(each, vars(each), (), False)
        for name, each in modules:
            if allocator := vars(each).get("rankallocator"):
                for key, part in {"rankallocator": allocator, "peft_config": allocator.peft_config}.items():
                    self.owners[f"{name}.{key}"] = Owner(part, vars(part), (), True, _OF_ADALORA)
        self.owners |= settings or {}
        things = [*own_modules, *others.values()]
        self.classes: dict[str, type] = {}
        """Those that its owners hold or name, apart from modules, data and the frameworks' own."""
        held = [type(each) for thing in things for each in box_of(thing).values() if self.reader.is_open(each)]
        not_values = (torch.nn.Module, Dataset, *map(type, others.values()))
        between = [each for one in functions for each in code.own_function(one)]

        def with_loops(found: Code) -> Code:
            for loop in loops:
                found.add_loop(*loop)
            return found

        for kind in (*held, *with_loops(self.code_of(things, bool, between)).kinds):
            if not (is_of_frameworks(kind) or issubclass(kind, not_values)):
                self.classes[kind.__qualname__] = kind
        in_passes = [hook for _, each in modules for hook in code.hooks_on(each)]
        self.of_passes = self.code_of(things, _IN_A_PASS.__contains__, in_passes)
        self.of_hooks = with_loops(self.code_of([*models.values(), *others.values()], _is_hook, between))
        whole = self.code_of(things, lambda name: not name.endswith(("__init__", *_LOADS_DATA)), in_passes + between)
        self.variables = Variables(with_loops(whole))
        self.owners[VARIABLES] = Owner(None, self.variables, (), True)

    def add_parts(self, parts: Mapping[str, Any]) -> list[str]:
        """Of these objects, the attributes count that hooks may change. Returns the names of those that have any."""
        known, hooks = {id(each.thing) for each in self.owners.values()}, self.of_hooks
        new = {id(each): (name, each) for name, each in parts.items() if id(each) not in known}
        hooks.add_kinds(type(each) for _, each in new.values())
        added = []
        for name, part in (each for each in new.values() if hasattr(each[1], "__dict__")):
            if keys := self._changed_by_hooks(part, new):
                self.owners[name] = Owner(part, vars(part), (), True, keys)
                added.append(name)
        return added

    def unwatched(self) -> list[Any]:
        """The values whose changes the watch may miss: generators, and what hooks shuffle in the data."""
        values = ((owner, each) for owner in self.owners.values() if owner.is_the_scripts for _, each in owner.items())
        return [
            each for owner, each in values if isinstance(each, GENERATORS) or (owner.only and _may_be_shuffled(each))
        ]

    def _changed_by_hooks(self, part: Any, others: Collection[int]) -> set[str]:
        """But for what a sampler changes as it is read, since a newcomer runs it through all epochs so far."""
        hooks, fields, is_iterated = self.of_hooks, vars(part), hasattr(type(part), "__iter__")
        named = {key: each for key, each in fields.items() if key in hooks.reads or isinstance(part, DataLoader)}
        keys = {key for key, each in named.items() if "shuffle" in hooks.reads and _may_be_shuffled(each)}
        if not isinstance(part, DataLoader):
            keys |= {key for key, each in named.items() if isinstance(each, GENERATORS) and not is_iterated}
            keys |= {key for method, key in _SET_BY_DATASETS.items() if method in hooks.reads}
            keys |= {key for key in hooks.sets_in | hooks.acts_on if id(fields.get(key)) not in others}
            keys |= hooks.sets_attributes
        return keys.intersection(dir(part)) - self.code_of([part], "__iter__".__eq__).sets

    def code_of(self, things: Collection[Any], is_wanted: Callable[[str], bool], more: Collection[Any] = ()) -> Code:
        """Their methods and the functions in their attributes, by name, with what those may call."""
        kinds = dict.fromkeys(map(type, things))
        functions = [each for kind in kinds for each in code.methods_of(kind)]
        functions += [each for thing in things for each in code.functions_in(thing)]
        return Code([*(each for name, each in functions if is_wanted(name)), *more], [*kinds, *self.classes.values()])

    def get(self, path: Path) -> Any:
        return get(self.box_at(path), path[-1])

    def put(self, path: Path, value: Any) -> None:
        put(self.box_at(path), path[-1], value)

    def box_at(self, path: Path) -> Any:
        """The container that holds the place, or an empty one if that is gone."""
        fields = self.owners[path[0]].fields if path[0] in self.owners else {}
        return functools.reduce(lambda box, key: box_of(get(box, key)), path[1:-1], fields)

    def is_the_scripts(self, path: Path) -> bool:
        """The script's code alone looks at it. torch goes through buffers."""
        return self.owners[path[0]].is_the_scripts and path[1] != BUFFERS

    def is_named_by(self, reader: Code, path: Path) -> bool:
        first, *keys = [key for key in path[1:] if type(key) is str and key != BUFFERS] or [""]
        return _name_in(first) in reader.reads and all(key in reader.reads or key in reader.texts for key in keys)

    def is_built_on(self, path: Path) -> bool:
        """A pass looks at it before it assigns it."""
        if self.is_entry(path):
            return not self.of_passes.builds_in.isdisjoint((_name_in(path[1]), key) for key in (path[-1], ANY_KEY))
        return path[-1] is None or _name_in(path[-1]) in self.of_passes.builds

    def is_entry(self, path: Path) -> bool:
        """Of a dict or a list."""
        is_inside = len(path) > 2 and path[-1] is not None and path[1] != BUFFERS
        return is_inside and isinstance(self.get(path[:-1]), dict | list)

    def is_assigned_in(self, path: Path) -> bool:
        """The script's passes or hooks assign to an attribute or an entry of it."""
        return any(_name_in(path[1]) in each.sets_in for each in (self.of_passes, self.of_hooks))

    def is_written_by(self, writer: Code, path: Path) -> bool:
        """That code assigns into it, or calls a method of it and drops the result, as in `self.table.add(row)`."""
        return any(name in writer.sets_in or name in writer.acts_on for name in _names_in(path))

    def joins_hooks_and_passes(self, path: Path) -> bool:
        return self.is_named_by(self.of_hooks, path) and self.is_named_by(self.of_passes, path)

    def named_by(self, reader: Code) -> dict[Path, Any]:
        """The script's attributes and variables that this code names, with their values."""
        owners = [each for each in self.owners.items() if each[1].is_the_scripts]
        return {
            (name, key): value for name, one in owners for key, value in one.items() if _name_in(key) in reader.reads
        }

    def iterators(self, reader: Code) -> list[Path]:
        """Those that this code may take items from."""
        values = self.named_by(reader) if "next" in reader.reads else {}
        return [path for path, each in values.items() if isinstance(each, Iterator) and not isinstance(each, IOBase)]

    def opaque(self, reader: Code) -> dict[Path, Any]:
        """The objects that this code may use, and that nothing but a digest shows a change in."""
        parts = (each for at, one in self.named_by(reader).items() for each in self.reader.parts(one, at, opaque=True))
        return {path: each.thing for path, each in parts if isinstance(each, Opaque)}

    def bears_on_passes(self, path: Path) -> bool:
        return not self.owners[path[0]].is_the_scripts or self.is_named_by(self.of_passes, path)

    def marks_of(self, values: Mapping[Path, Any], **how: bool) -> dict[Path, list[Any]]:
        """A list or an array may be all of the data, so it is read to its end only if the script writes into it."""
        codes = (self.of_passes, self.of_hooks)
        whole = {path for path in values if any(self.is_written_by(each, path) for each in codes)}
        return self.reader.marks(values, whole, **how)

    def marks(self) -> dict[str, list[Any]]:
        """Of the variables, and of all the modules' attributes and buffers, whoever has written those."""
        values = {
            f"{name}.{key}": value
            for name, owner in self.owners.items()
            if owner.is_module
            for key, value in (*owner._replace(is_the_scripts=True).items(), *owner.fields[BUFFERS].items())
        }
        variables = {name_of((VARIABLES, key)): value for key, value in self.owners[VARIABLES].items()}
        return self.reader.marks(values, all_objects=True, by_value=True) | self.reader.marks(variables, by_value=True)


def name_of(path: Path) -> str:
    """For messages. All the entries of a table have one name."""
    if path[0] == VARIABLES:
        path = (f"the variable {_name_in(path[1])}", *path[2:])
    keys = (key for key in path[1:] if key not in (BUFFERS, None))
    return str(path[0]) + "".join(f".{key}" if type(key) is str and key.isidentifier() else "[...]" for key in keys)


def get(box: Any, key: Any) -> Any:
    """In a list, a deque or a set, the key None stands for all items."""
    if isinstance(box, Mapping):
        return box.get(key, ABSENT)
    if key is None:
        return copy.copy(box)
    return box[key] if isinstance(box, list | tuple | deque) and isinstance(key, int) and key < len(box) else ABSENT


def put(box: Any, key: Any, value: Any) -> None:
    if isinstance(box, Mapping) or key is not None:
        with contextlib.suppress(LookupError, TypeError):
            box.__delitem__(key) if value is ABSENT else box.__setitem__(key, value)
    elif isinstance(box, list | deque | set):
        box.clear()
        box.update(value) if isinstance(box, set) else box.extend(value)


def _may_be_shuffled(value: Any) -> bool:
    return type(value) is list or (type(value) is np.ndarray and value.ndim > 0 and value.flags.writeable)


def _name_in(key: object) -> str:
    """A variable's key may have more after a space."""
    return str(key).partition(" ")[0]


def _names_in(path: Path) -> set[str]:
    """By which code comes to that place. A loop's `self` leads to all of them."""
    return {_name_in(key) for key in path[1:] if type(key) is str} - {"self"}


def _is_hook(name: str) -> bool:
    return name not in _IN_A_PASS and name.startswith(("on_", "log", "_maybe_log", "optimizer_", "lr_scheduler_"))
