"""What the client exports, and the public members of its classes."""

import __future__

import ast
import contextlib
import dataclasses
import importlib.util
from pathlib import Path

MODULES = [f"lighthouse_client{suffix}" for suffix in ("", ".training", ".training.transport", ".elastic")]
INTEGRATIONS = [f"lighthouse_client.integrations.{name}" for name in ("accelerate", "lightning", "transformers")]
MADE_ONLY_BY_US = ("Loop",)  # Scripts are given these, so their constructors are not public.
PROTOCOLS = ("__init__", "__enter__", "__exit__", "__iter__", "__len__", "__call__")


def exports():
    """Each exported name's path, and its value."""
    for module in map(importlib.import_module, MODULES):
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)
    for module in INTEGRATIONS:
        yield from ((f"{module}.{name}", cls) for name, cls in _classes_without_framework(module).items())


def members(cls):
    """The public methods and attributes that come from this project."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("lighthouse_client")]
    names = {name for base in ours for name in (*vars(base), *_attributes(base))}
    hidden = {"__init__"} if cls.__name__ in MADE_ONLY_BY_US else set()
    return {name for name in names - hidden if name in PROTOCOLS or not name.startswith("_")}


def _source(module):
    return ast.parse(Path(importlib.util.find_spec(module).origin).read_text()).body


def _classes_without_framework(module, exported=None):
    """A module's exported classes, with empty classes for all that it imports. The frameworks take long to load."""
    nodes = _source(module)
    if exported is None:
        (exported,) = (ast.literal_eval(node.value) for node in nodes if ast.unparse(node).startswith("__all__ = "))
    imported = {alias.name: node.module for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    scope = {name: type(name, (), {}) for name in (*imported, "_Base")} | {"__name__": module, "contextlib": contextlib}
    classes = ast.Module([node for node in nodes if isinstance(node, ast.ClassDef) and node.name in exported], [])
    exec(compile(classes, module, "exec", __future__.annotations.compiler_flag), scope)
    for name in imported.keys() & exported:
        scope |= _classes_without_framework(imported[name], [name])
    return {name: scope[name] for name in exported}


def _attributes(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    (definition,) = (node for node in _source(cls.__module__) if getattr(node, "name", None) == cls.__name__)
    nodes = ast.walk(definition)
    stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return [node.attr for node in stores if getattr(node.value, "id", None) == "self"]
