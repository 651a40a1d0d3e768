"""docs/python.md has every exported name, with its present signature, and nothing that is gone."""

import dataclasses
import inspect
import re

from tests.deploy.shipped import ROOT
from tests.manual.exports import exports, members

EXPORTS = {path.rpartition(".")[2]: value for path, value in exports()}
ERRORS = [name for name in EXPORTS if name.endswith("Error")]


def sections():
    """For each section, the exports that it is about and its entries: signatures, and its tables' first columns."""
    page = (ROOT / "docs/python.md").read_text()
    for heading, text in re.findall(r"^#+ (.+)\n((?:(?!#).*\n)*)", page, re.MULTILINE):
        if names := ERRORS if heading == "Errors" else re.findall(r"`(\w+)`", heading):
            blocks = "\n\n".join(re.findall(r"```python\n(.+?)\n```", text, re.DOTALL)).split("\n\n")
            cells = "".join(re.findall(r"^\|(.+?)\|", text, re.MULTILINE))
            yield names, {" ".join(each.split()) for each in (*blocks, *re.findall(r"`(.+?)`", cells)) if each}


def call(name, function):
    """As the page writes it: without `self` and annotations, and with `...` for a default that is a function."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return name + re.sub(r"<function .+?>", "...", str(bare)).replace("'", '"')


def spellings(name):
    """For each thing that the page must list about an export, the ways in which it may be written."""
    value = EXPORTS[name]
    if name in ERRORS:
        yield {name}
        return
    if not inspect.isclass(value):
        yield {call(name, value)}
        return
    fields = {each.name: each.default for each in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else {}
    if "__init__" in members(value) and not fields and inspect.signature(value).parameters:
        yield {call(name, value)}
    for member in (each for each in members(value) if not each.startswith("_")):
        if fields.get(member, dataclasses.MISSING) is not dataclasses.MISSING:
            yield {f"{member}={fields[member]!r}".replace("'", '"')}
        elif inspect.isroutine(method := getattr(value, member, None)):
            # An override of a framework's method has the framework's signature.
            yield {call(member, method), *[member] * (".integrations." in value.__module__)}
        else:
            yield {member}


def test_every_export_has_a_section():
    assert sorted(name for names, _ in sections() for name in names) == sorted(EXPORTS)


def test_every_member_is_listed_with_its_signature():
    for names, entries in sections():
        wanted = [each for name in names for each in spellings(name)]
        assert [each for each in wanted if not each & entries] == [], f"missing under {names}"
        arguments = [inspect.signature(EXPORTS[name]).parameters for name in names if name not in ERRORS]
        assert entries.difference(*wanted, *arguments) == set(), f"stale under {names}"
