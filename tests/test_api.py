"""Pins the public names and signatures. `python -m tests.test_api` rewrites the pin."""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import jaxroll
from jaxroll import examples
from jaxroll.examples import _experiment

PIN = Path(__file__).with_name("public_api.txt")


def signature(function):
    given = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in given.parameters.values()]
    return str(given.replace(parameters=bare, return_annotation=given.empty))


def public_objects():
    for name in jaxroll.__all__:
        value = getattr(jaxroll, name)
        if inspect.ismodule(value):
            yield from ((f"{name}.{part}", getattr(value, part)) for part in value.__all__)
        else:
            yield name, value


def describe_class(name, kind):
    if dataclasses.is_dataclass(kind):
        fields = [f.name for f in dataclasses.fields(kind) if not f.name.startswith("_")]
        yield f"class {name}({', '.join(fields)})"
    elif issubclass(kind, Exception):
        yield f"class {name} < {kind.__base__.__name__}"
    else:
        yield f"class {name}{signature(kind)}"
    for base in kind.__mro__:
        for member, value in vars(base).items() if base.__module__.startswith("jaxroll") else ():
            if member.startswith("_") or member == "replace":
                continue
            if isinstance(value, property):
                yield f"{name}.{member}"
            elif inspect.isroutine(value):
                yield f"{name}.{member}{signature(getattr(kind, member))}"


def describe():
    for name, value in public_objects():
        if isinstance(value, type):
            yield from describe_class(name, value)
        else:
            yield name + signature(value)
    for module in pkgutil.iter_modules(examples.__path__):
        if not module.name.startswith("_"):
            config = importlib.import_module(f"jaxroll.examples.{module.name}").Config
            parser: argparse.ArgumentParser = _experiment._parser(config, None)
            for name in vars(parser.parse_args([])):
                yield f"examples.{module.name} --{name.replace('_', '-')}"


def test_the_public_api_is_the_pinned_one():
    assert sorted(set(describe())) == PIN.read_text().splitlines()


def test_everything_public_is_documented():
    assert [name for name, value in public_objects() if not inspect.getdoc(value)] == []


if __name__ == "__main__":
    PIN.write_text("\n".join(sorted(set(describe()))) + "\n")
