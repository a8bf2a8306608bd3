"""Writes docs/api.md from each public namespace's `__all__`. Run it after changing the public surface."""

import importlib
import inspect
import re
import sys
from collections import defaultdict
from pathlib import Path

NAMESPACES = [
    "autopar.context",
    "autopar.common",
    "autopar.common.initializer",
    "autopar.ops",
    "autopar.ops.composite",
    "autopar.ops.functional",
    "autopar.nn",
    "autopar.nn.utils",
    "autopar.train",
    "autopar.amp",
    "autopar.dataset",
    "autopar.dataset.config",
    "autopar.dataset.transforms",
    "autopar.dataset.vision",
    "autopar.communication",
    "autopar.parallel",
    "autopar.runtime",
    "autopar.profiler",
    "autopar.models",
    "autopar",
]
THIN_LAYERS = {
    **{f"autopar.mint{part}": "PyTorch" for part in ("", ".nn", ".nn.functional", ".optim", ".distributed")},
    "autopar.numpy": "NumPy",
}
"""These get only a list of names, since another library's manual describes them."""
WITH_MEMBERS = {"Tensor", "Parameter", "Cell", "Primitive", "Optimizer", "Model", "Dataset", "Plan"}

INTRODUCTION = """\
# API reference

Every public name, under the first namespace that has it; what isn't here is private. `autopar` itself also
has the names of `context`, `common` and `train`, and MindSpore's deeper import paths, such as
`autopar.nn.layer.conv` and `autopar.ops.operations`, work too. An op class is shown with its settings and then
its inputs. [Differences from MindSpore](mindspore.md) has a page of its own.

`python docs/make_api_page.py` writes this page from the code.
"""


def parameters(function, skip=0):
    """The signature without annotations, and without defaults that have no short form."""
    shown = []
    for parameter in list(inspect.signature(function).parameters.values())[skip:]:
        parameter = parameter.replace(annotation=parameter.empty)
        shown.append(f"{parameter.name}=..." if " at 0x" in str(parameter) else str(parameter))
    return f"({', '.join(shown)})"


def call_form(name, member):
    if inspect.isfunction(member):
        return name + parameters(member)
    if not inspect.isclass(member) or not inspect.isfunction(member.__init__):
        return name
    has_settings = member.__init__.__qualname__ != "Primitive.__init__"
    form = name + (parameters(member.__init__, skip=1) if has_settings else "()")
    if inspect.isfunction(compute := getattr(member, "compute", None)):
        form += parameters(compute, skip=inspect.isfunction(inspect.getattr_static(member, "compute")))
    return form


def summary(member):
    text = (
        vars(member).get("__doc__")
        if inspect.isclass(member)
        else inspect.isfunction(member) and member.__doc__
    )
    if not text or text.startswith(f"{member.__name__}("):  # a dataclass's is its signature
        return ""
    return ": " + " ".join(text.split("\n\n")[0].split())


def entry(name, member):
    line = f"- `{call_form(name, member)}`{summary(member)}"
    if name in WITH_MEMBERS:
        line += (
            "\n  Members: " + ", ".join(f"`{key}`" for key in dir(member) if not key.startswith("_")) + "."
        )
    return line


def page():
    current, legacy, seen = defaultdict(list), defaultdict(list), set()
    namespaces = {path: importlib.import_module(path) for path in NAMESPACES}
    legacy_modules = [
        module
        for path, module in sys.modules.items()
        if re.match(r"autopar\..*(legacy|algo_parameter)", path)
    ]
    for path, namespace in namespaces.items():
        for name in sorted(namespace.__all__):
            member = getattr(namespace, name)
            if not inspect.ismodule(member) and (name, id(member)) not in seen:
                seen.add((name, id(member)))
                is_legacy = any(
                    name in vars(module).get("__all__", ()) and vars(module)[name] is member
                    for module in legacy_modules
                )
                (legacy if is_legacy else current)[path].append(entry(name, member))
    parts = [INTRODUCTION]
    parts += [f"## `{path}`\n\n" + "\n".join(lines) + "\n" for path, lines in current.items()]
    for path, library in THIN_LAYERS.items():
        names = ", ".join(f"`{name}`" for name in sorted(importlib.import_module(path).__all__))
        parts.append(f"## `{path}`\n\nAs in {library}, with MindSpore's names of arguments: {names}.\n")
    parts.append("## Names that only old scripts use\n")
    parts += [f"### `{path}`\n\n" + "\n".join(lines) + "\n" for path, lines in legacy.items()]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
