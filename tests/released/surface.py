"""Everything that a user's program can depend on, one fact a line: names, arguments, flags, routes and their fields.

`python -m tests.released.surface` writes the facts that released.txt lacks to added.txt. A release moves them over.
"""

import __future__

import ast
import contextlib
import dataclasses
import importlib.util
import inspect
import typing
from pathlib import Path

import click

from lighthouse.api.app import App
from lighthouse.cli import main
from lighthouse.service.service import Service
from lighthouse.store.memory import MemoryStore
from lighthouse_client.launch.cli import _parser as launcher_parser
from lighthouse_client.training.checkpoints.export import _parser as export_parser

RELEASED, ADDED = (Path(__file__).with_name(name) for name in ("released.txt", "added.txt"))
MODULES = [f"lighthouse_client{suffix}" for suffix in ("", ".training", ".training.transport", ".elastic")]
INTEGRATIONS = [f"lighthouse_client.integrations.{name}" for name in ("accelerate", "lightning", "transformers")]
MADE_ONLY_BY_US = ("Loop",)  # Scripts are given these, so their constructors are not public.
PROTOCOLS = ("__init__", "__enter__", "__exit__", "__iter__", "__len__", "__call__")
REQUIRED = " (required)"  # Ends a fact that every caller must act on. Its first word is what it is about.


def facts():
    return {*_python(), *_commands(), *_client_commands(), *_routes()}


def read(path):
    return set(path.read_text().splitlines())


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


def _classes_without_framework(module):
    """A module's exported classes, with empty classes for all that it imports. The frameworks take long to load."""
    nodes = _source(module)
    (exported,) = (ast.literal_eval(node.value) for node in nodes if ast.unparse(node).startswith("__all__ = "))
    imported = (alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names)
    scope = {name: type(name, (), {}) for name in (*imported, "_Base")} | {"__name__": module, "contextlib": contextlib}
    classes = ast.Module([node for node in nodes if isinstance(node, ast.ClassDef) and node.name in exported], [])
    exec(compile(classes, module, "exec", __future__.annotations.compiler_flag), scope)
    return {name: scope[name] for name in exported}


def _python():
    seen = {}
    for path, value in exports():
        yield path
        if seen.setdefault(value, path) == path:
            yield from _class(path, value) if inspect.isclass(value) else _arguments(path, value)


def _class(path, cls):
    if issubclass(cls, Exception):
        yield from (f"{path} is a {base.__name__}" for base in cls.__mro__[1:-3])
    yield from (f"{path} overrides {name}{REQUIRED}" for name in getattr(cls, "__abstractmethods__", ()))
    for name in members(cls):
        owner = path if name == "__init__" else f"{path}.{name}"
        yield owner
        if inspect.isroutine(member := getattr(cls, name, None)) and name != "__exit__":
            yield from _arguments(owner, member)


def _attributes(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    (definition,) = (node for node in _source(cls.__module__) if getattr(node, "name", None) == cls.__name__)
    nodes = ast.walk(definition)
    stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return [node.attr for node in stores if getattr(node.value, "id", None) == "self"]


def _arguments(path, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters):
        if typing.get_origin(each.annotation) is typing.Unpack:
            yield from (f"{path} takes {name}" for name in typing.get_args(each.annotation)[0].__annotations__)
        elif each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path} takes any {each.kind.description}"
        else:
            fact = f"{path} takes {each.name}" + ("" if each.kind == each.KEYWORD_ONLY else f" at {position}")
            yield fact + REQUIRED if each.default is each.empty else f"{fact}, by default {_default(each.default)}"


def _default(value):
    plain = value is None or isinstance(value, int | float | str | tuple)
    return repr(value) if plain else f"a {type(value).__name__}"


def _commands():
    for name, command in main.commands.items():
        yield (path := f"lighthouse:{name}")
        for position, each in enumerate(each for each in command.params if isinstance(each, click.Argument)):
            yield f"{path} takes {each.name.upper()} at {position}" + REQUIRED * each.required
        for each in (each for each in command.params if isinstance(each, click.Option)):
            yield from (f"{path} takes {word}" + REQUIRED * each.required for word in each.opts + each.secondary_opts)
            if each.envvar:
                yield f"{path} reads {each.envvar}"


def _client_commands():
    for name, parser in (("lighthouse-run", launcher_parser()), ("lighthouse-export", export_parser())):
        yield from (f"{name} takes {word}" for each in parser._actions for word in each.option_strings)


def _routes():
    document = App(Service(MemoryStore())).api.openapi()

    def fields(schema, prefix=""):
        if "$ref" in schema:
            schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        for inner in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
            yield from fields(inner, prefix)
        for name, inner in schema.get("properties", {}).items():
            yield prefix + name, name in schema.get("required", ())
            yield from fields(inner, f"{prefix}{name}.")

    def body(part):
        return fields(part.get("content", {}).get("application/json", {}).get("schema", {}))

    for url, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (path := f"{method.upper()}:{url}")
            for each in operation.get("parameters", ()):
                if each["in"] == "query":
                    yield f"{path} takes ?{each['name']}" + REQUIRED * each["required"]
            for name, required in body(operation.get("requestBody", {})):
                parent, _, last = name.rpartition(".")
                yield from [f"{path}:{parent}"] * bool(parent)
                yield f"{path}{f':{parent}' if parent else ''} takes {last}" + REQUIRED * required
            yield from (f"{path} gives {name}" for name, _ in body(operation["responses"]["200"]))


def breaks(released, current):
    """The changes that could stop a program that was written against the release."""

    def now_optional(fact):
        stem = fact.removesuffix(REQUIRED)
        return stem != fact and any(each == stem or each.startswith(f"{stem}, by default") for each in current)

    gone = [fact for fact in released - current if not now_optional(fact)]
    demanded = [fact for fact in current - released if fact.endswith(REQUIRED) and fact.split()[0] in released]
    return sorted([*(f"gone: {fact}" for fact in gone), *(f"new: {fact}" for fact in demanded)])


if __name__ == "__main__":
    ADDED.write_text("".join(f"{fact}\n" for fact in sorted(facts() - read(RELEASED))))
