"""The public names and signatures are pinned, and each name is documented.

A name is kept for good. After adding one, run this file as a script to rewrite tests/golden/interface.txt.
"""

import ast
import importlib
import inspect
import pkgutil
import re
import textwrap
import tomllib
from pathlib import Path

import batchline
from batchline._context.running import WorkerInfo
from batchline._loader.stats import Stats
from batchline.umap._control import Progress

MODULES = (
    "batchline",
    "batchline.audio",
    "batchline.text",
    "batchline.torch",
    "batchline.umap",
    "batchline.video",
    "batchline.vision",
)
# Users are handed these, and never name their classes.
RECORDS = {"DataLoader.stats": Stats, "worker_info": WorkerInfo, "umap.ParametricUMAP.fit": Progress}
PROTOCOLS = ("__call__", "__len__", "__getitem__", "__getitems__", "__getbatch__", "__iter__", "__aiter__", "__enter__")
GOLDEN = Path(__file__).parent / "golden" / "interface.txt"


def signature(function, bound=False):
    """Without annotations, which may be refined and which print differently from one Python to the next."""
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def assigned(kind):
    """Each NAME of a `self.NAME = ...` in a class's methods."""
    for method in filter(inspect.isfunction, vars(kind).values()):
        if (method := inspect.unwrap(method)).__code__.co_filename.startswith(batchline.__path__[0]):
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
                match node:
                    case ast.Attribute(ast.Name("self"), name, ast.Store()):
                        yield name


def members(kind):
    """What our own classes define or assign. What PyTorch or scikit-learn adds is theirs to change."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("batchline"):
            found = dict.fromkeys(assigned(base)) | found
            found |= {name: value for name, value in vars(base).items() if "sklearn" not in type(value).__module__}
    return found


def describe(name, value):
    """The lines for one public name: itself, and then its methods, properties and attributes."""
    if not inspect.isclass(value):
        yield name + signature(value)
    elif issubclass(value, Exception):
        yield f"{name}({', '.join(base.__name__ for base in value.__bases__)})"
    else:
        yield name + ("" if value is batchline.Sampler else signature(value))
        for attribute, member in sorted(members(value).items()):
            if attribute.startswith("_"):
                yield from [f"{name}.{attribute}"] * (attribute in PROTOCOLS)
            elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
                yield f"{name}.{attribute}{signature(getattr(value, attribute), bound=inspect.isfunction(member))}"
            else:
                yield f"{name}.{attribute}" + (" = ..." if getattr(member, "fset", None) else "")


def public_names():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield f"{module.__name__}.{name}".removeprefix("batchline."), getattr(module, name)


def interface():
    lines = [line for name, value in public_names() for line in describe(name, value)]
    return lines + [f"{name} gives {', '.join(record.__annotations__)}" for name, record in RECORDS.items()]


def test_the_names_and_signatures_are_those_that_were_released():
    assert interface() == GOLDEN.read_text().splitlines()


def test_no_other_module_looks_public():
    def public_modules(package):
        found = pkgutil.iter_modules(importlib.import_module(package).__path__)
        return [f"{package}.{module.name}" for module in found if not module.name.startswith("_")]

    assert ["batchline", *(name for package in MODULES for name in public_modules(package))] == list(MODULES)


def test_every_name_has_a_docstring_for_the_reference():
    assert [name for name, value in public_names() if not value.__doc__] == []


def test_the_docstrings_of_the_loader_and_its_stats_explain_every_argument_and_field():
    for kind in batchline.DataLoader, Stats:
        assert [name for name in inspect.signature(kind).parameters if f" {name}: " not in kind.__doc__] == []


def test_the_version_is_the_same_wherever_it_is_written():
    root = Path(__file__).parents[1]
    assert tomllib.loads((root / "pyproject.toml").read_text())["project"]["version"] == batchline.__version__
    assert re.findall(r"(?m)^## (.*)", (root / "CHANGELOG.md").read_text())[0] == batchline.__version__


if __name__ == "__main__":
    GOLDEN.write_text("\n".join(interface()) + "\n")
