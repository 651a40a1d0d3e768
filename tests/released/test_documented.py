"""What the release's user docs show is still there, and can be called as they say. Anything may be added."""

import dataclasses
import importlib
import inspect
import re
import tomllib
from pathlib import Path

import click
import pytest
import yaml

from lighthouse.api import job_metrics
from lighthouse.cli import main
from lighthouse_client.elastic.options import Options as RendezvousOptions
from lighthouse_client.launch.cli import _parser as launcher_parser
from lighthouse_client.training.checkpoints.export import _parser as export_parser
from tests.deploy.shipped import ROOT
from tests.manual.exports import INTEGRATIONS, exports, members

DOCUMENTED = tomllib.loads(Path(__file__).with_name("documented.toml").read_text())
EXPORTS = dict(exports())


def lacking(words, present):
    return [word for word in words.split() if word not in present]


def find(module, name):
    return EXPORTS[f"{module}.{name}"] if module in INTEGRATIONS else getattr(importlib.import_module(module), name)


def broken_arguments(documented, function):
    """The arguments by which a call that follows the documented signature would now fail, or mean something else."""
    then = inspect.signature(eval(f"lambda {documented[1:-1]}: None")).parameters
    now = {name: each for name, each in inspect.signature(function).parameters.items() if name != "self"}

    def is_kept(place, old):
        if old.kind in (old.VAR_POSITIONAL, old.VAR_KEYWORD):
            return any(each.kind == old.kind for each in now.values())
        if (new := now.get(old.name)) is None or new.kind > old.kind:
            return False
        if old.kind != old.KEYWORD_ONLY and list(now).index(old.name) != place:
            return False
        return old.default in (old.empty, new.default) or (old.default is ... and new.default is not new.empty)

    named = (each for each in now.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    demanded = [each.name for each in named if each.default is each.empty and each.name not in then]
    return [old.name for place, old in enumerate(then.values()) if not is_kept(place, old)] + demanded


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, *, c=2, d=3: None, []),
        (lambda a=0, b=1, c=2: None, []),
        (lambda a, b=1, **rest: None, ["c"]),
        (lambda a, d=0, b=1, *, c=2: None, ["b"]),
        (lambda a, *, b=1, c=2: None, ["b"]),
        (lambda a, b=5, *, c=2: None, ["b"]),
        (lambda a, b=1, *, c=2, d: None, ["d"]),
    ],
)
def test_which_changes_of_a_signature_break_a_call(function, broken):
    assert broken_arguments("(a, b=1, *, c=2)", function) == broken


@pytest.mark.parametrize("module", DOCUMENTED["python"])
def test_python_names_and_their_arguments(module):
    for name, entries in DOCUMENTED["python"][module].items():
        value = find(module, name)
        for member, signature in re.findall(r"(?=\S)(\w*)(\([^;]*\))?;?", " ".join(entries.split())):
            assert not member or member in members(value), f"{name}.{member}"
            if signature:
                assert broken_arguments(signature, getattr(value, member) if member else value) == [], (name, member)


def test_a_transport_of_the_users_own_needs_no_further_method():
    base = EXPORTS["lighthouse_client.training.CheckpointTransport"]
    assert base.__abstractmethods__ <= {"send", "receive"}


def test_errors_are_caught_by_their_bases():
    for path, bases in DOCUMENTED["errors"].items():
        assert lacking(bases, [base.__name__ for base in EXPORTS[path].__mro__]) == [], path


@pytest.mark.parametrize(("command", "words"), DOCUMENTED["commands"].items(), ids=DOCUMENTED["commands"])
def test_commands_and_their_flags(command, words):
    if parser := {"lighthouse-run": launcher_parser, "lighthouse-export": export_parser}.get(command):
        assert lacking(words, [flag for action in parser()._actions for flag in action.option_strings]) == []
        return
    parameters = main.commands[command.split()[1]].params
    arguments = [each.name.upper() for each in parameters if isinstance(each, click.Argument)]
    flags = {flag: each for each in parameters if isinstance(each, click.Option) for flag in each.opts}
    assert lacking(words, [*arguments, *flags]) == []
    assert words.split()[: len(arguments)] == arguments
    for flag in words.split():
        if command == "lighthouse serve" or flag.endswith(("url", "token", "bundle")):
            assert flags[flag].envvar == f"LIGHTHOUSE_{flag[2:].upper().replace('-', '_')}"


def test_routes_and_their_fields(lighthouse):
    document = lighthouse.http.get("/openapi.json").json()

    def fields(schema, prefix=""):
        """Each field's dotted name, and whether it is required."""
        if "$ref" in schema:
            schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        for inner in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
            yield from fields(inner, prefix)
        for name, inner in schema.get("properties", {}).items():
            yield prefix + name, not prefix and name in schema.get("required", ())
            yield from fields(inner, f"{prefix}{name}.")

    def body(part):
        return dict(fields(part.get("content", {}).get("application/json", {}).get("schema", {})))

    for route, then in DOCUMENTED["routes"].items():
        method, url = route.split()
        operation, needs = document["paths"][url][method.lower()], then.get("needs", "")
        query = {
            f"?{each['name']}": each["required"] for each in operation.get("parameters", ()) if each["in"] == "query"
        }
        taken = body(operation.get("requestBody", {})) | query
        assert lacking(f"{needs} {then.get('takes', '')}", taken) == [], route
        assert {name for name, required in taken.items() if required} <= set(needs.split()), route
        assert lacking(then.get("gives", ""), body(operation["responses"]["200"])) == [], route


def test_metrics(lighthouse):
    assert lacking(DOCUMENTED["job_metrics"], [family.name for family in job_metrics.FAMILIES]) == []
    assert b'lighthouse_job_damaged{training_job="a"} 1' in job_metrics.damaged(["a"])
    exported = re.findall(r"^# TYPE lighthouse_(\w+)", lighthouse.http.get("/metrics").text, re.MULTILINE)
    assert lacking(DOCUMENTED["instance_metrics"], exported) == []


@pytest.mark.parametrize(
    ("kind", "package"),
    [("variables", "client/lighthouse_client"), ("stop_reasons", "client/lighthouse_client"), ("codes", "lighthouse")],
)
def test_variables_and_codes_keep_their_spelling(kind, package):
    """What each does has tests of its own, which a renaming would take along."""
    source = "".join(path.read_text() for path in (ROOT / package).rglob("*.py"))
    assert lacking(DOCUMENTED[kind], re.findall(r'"(\w+)"', source)) == []


def test_options_of_the_torchrun_backend():
    assert lacking(DOCUMENTED["rdzv_conf"], [field.name for field in dataclasses.fields(RendezvousOptions)]) == []


def test_values_of_the_chart():
    values = yaml.safe_load((ROOT / "deploy/helm/lighthouse/values.yaml").read_text())
    nested = [f"{key}.{inner}" for key, value in values.items() if isinstance(value, dict) for inner in value]
    assert lacking(DOCUMENTED["chart_values"], [*values, *nested]) == []
