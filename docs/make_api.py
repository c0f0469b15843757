"""Write docs/reference/api.md from the signatures and Google-style docstrings. ``make api`` runs this.

Signatures come from the source and not from ``inspect``, whose text depends on Python's and torch's versions.
"""

import ast
import inspect
import re
import sys
import textwrap
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin

PAGE = Path(__file__).parent / "reference/api.md"
WIDTH = 100
TABLES = {"Args:": "| Argument | Is |", "Attributes:": "| Attribute | Is |", "Raises:": "| Raises | When |"}

INTRODUCTION = """\
<!-- `make api` writes this page from the docstrings. Edit those, or docs/make_api.py. -->
# Python API

This is irmanet's Python interface. Names that no page of these docs mentions are internal, and may change.
"""
# Each module's section, with its first lines. A section lists the module's `__all__`.
SECTIONS = {
    "irmanet": "Training and trained models. [The how-to](../how-to/python.md) has examples, and "
    "lists what an `AnyImage` can be. The classes from `RunResult` on are results, and need no import.",
    "irmanet.training": "The LightningModules and the DataModule that `irmanet train` uses, for your own "
    "Trainer too. [The how-to](../how-to/lightning.md) has examples. "
    "A `Batch` is `(inputs, targets)`, and `Tensors` is a dictionary of tensors.",
    "irmanet.ops": "Image operations for CPU and GPU, with the papers' defaults. The functions take batches. "
    "The classes are `nn.Module`s, which [compose with other transforms](../how-to/transforms.md).",
    "irmanet.data": "Reading [image files](image-files.md), and drawing synthetic ones.",
    "irmanet.irma": "[The IRMA code](irma-code.md), its terms and its error. Importing it loads no torch.",
    "irmanet.errors": "",
}
# Names beside a module's `__all__`: the types of results, and the names of a module without an `__all__`.
FURTHER = {
    "irmanet": [
        *(f"irmanet.launch.api.{name}" for name in ("RunResult", "SweepResult", "TuningResult")),
        *(f"irmanet.models.annotator.{name}" for name in ("Prediction", "Explanation")),
    ],
    "irmanet.errors": ["irmanet.errors.IrmanetError"],
}
# Names that start their section. A method that several classes share is described under the first of them.
LEADING = ("train", "Classifier")
# The page shows each method and property that has a docstring, except these, which serve irmanet's packages.
INTERNAL = {
    "Annotator": "answers choose_decoding describe may_use_bfloat16 of_ensemble outputs part_traits "
    "predicting_embed predictions read stream",
    "TrainingModule": "loss_and_guess matches_its_parts",
    "RadiographDataModule": "draws for_stage load rows sample",
    "Scheme": "label_set table_columns without_wildcards",
}


def page():
    entries = {module: list(_entries(module)) for module in SECTIONS}
    blocks, shown = [INTRODUCTION.strip()], {}
    rows = [
        f"| {_link(f'`{module}`')} | {', '.join(_link(_title(*entry), entry[0]) for entry in listed)} |"
        for module, listed in entries.items()
    ]
    blocks.append("\n".join(["| Module | Names |", "|---|---|", *rows]))
    for module, listed in entries.items():
        blocks += [f"## `{module}`", SECTIONS[module]]
        for name, value in listed:
            blocks.append(f"### {_title(name, value)}")
            if inspect.isclass(value):
                blocks += _class(value, shown)
            elif callable(value):
                blocks += _function(value, name)
            else:
                blocks.append(_code(f"{name} = {value!r}"))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _entries(name):
    module = import_module(name)
    for listed in sorted(getattr(module, "__all__", ()), key=lambda listed: listed not in LEADING):
        yield listed, getattr(module, listed)
    for path in FURTHER.get(name, ()):
        home, _, listed = path.rpartition(".")
        yield listed, getattr(import_module(home), listed)


def _title(name, value):
    return f"class `{name}`" if inspect.isclass(value) else f"`{name}`"


def _link(heading, name=None):
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{f'`{name}`' if name else heading}](#{anchor})"


def _class(kind, shown):
    """Describe a class. ``shown`` collects the class under which each method is described."""
    lineage = [base for base in kind.__mro__ if base.__module__.startswith("irmanet.")]
    members = {}
    for base in lineage:
        for name, member in vars(base).items():
            function = getattr(member, "fget", None) or getattr(member, "func", None)
            function = function or getattr(member, "__func__", member)
            if inspect.isfunction(function) and function.__doc__ and not name.startswith("_"):
                members.setdefault(name, function)
    bases = [base for base in kind.__mro__[1:-1] if base not in lineage][:1]
    bases = [base for base in kind.__bases__ if _is_listed(base)] or bases
    names = [base.__name__ for base in bases if base.__name__ not in ("BaseModel", "tuple")]
    names = ["`nn.Module`" if name == "Module" else f"`{name}`" for name in names]
    blocks = [_code(_constructor(kind, lineage)), f"Subclass of {names[0]}." if names else ""]
    blocks += _docstring(kind.__doc__)
    hidden = " ".join(INTERNAL.get(base.__name__, "") for base in lineage).split()
    inherited = []
    for name, function in members.items():
        if name in hidden:
            continue
        if function in shown:
            inherited.append(_link(f"`{shown[function]}.{name}`", name))
        else:
            shown[function] = kind.__name__
            blocks += [f"#### `{kind.__name__}.{name}`", *_function(function, name)]
    return [*blocks, f"#### Also in `{kind.__name__}`\n\n{', '.join(inherited)}" if inherited else ""]


def _is_listed(kind):
    return any(kind is value for module in SECTIONS for _, value in _entries(module))


def _constructor(kind, lineage):
    """The signature of ``__init__`` or, where a library writes that from the fields, the public fields."""
    fields = []
    for base in lineage:
        for node in _parsed(base).body:
            if isinstance(node, ast.FunctionDef) and node.name == "__init__":
                return _call(f"class {kind.__name__}", _parameters(node, base))
        fields = [_field(node, base) for node in _parsed(base).body if _is_field(node)] + fields
    return _call(f"class {kind.__name__}", fields) if fields else f"class {kind.__name__}"


def _is_field(node):
    return isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_")


def _field(node, owner):
    return _parameter(
        node.target.id,
        node.annotation,
        ast.Constant(...) if isinstance(node.value, ast.Call) else node.value,
        owner,
    )


def _function(function, name):
    node = _parsed(function)
    decorators = {ast.unparse(decorator) for decorator in node.decorator_list}
    # A context manager's annotation describes its generator, which callers never see.
    result = (
        _source(node.returns, function, True) if node.returns and "contextmanager" not in decorators else ""
    )
    if decorators & {"property", "cached_property"}:
        signature = f"{name}: {result}"
    else:
        marks = "".join(f"@{mark}\n" for mark in sorted(decorators & {"classmethod", "contextmanager"}))
        signature = marks + _call(f"def {name}", _parameters(node, function), result and f" -> {result}")
    return [_code(signature), *_docstring(function.__doc__)]


def _parsed(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def _parameters(node, owner):
    given = node.args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
    rows = [("", one, default) for one, default in zip(given.args, defaults, strict=True)]
    if given.vararg or given.kwonlyargs:
        rows.append(("*", given.vararg or ast.arg("", None), None))
    rows += [("", one, default) for one, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)]
    rows += [("**", given.kwarg, None)] if given.kwarg else []
    return [
        _parameter(stars + one.arg, one.annotation, default, owner)
        for stars, one, default in rows
        if one.arg not in ("self", "cls")
    ]


def _parameter(name, annotation, default, owner):
    typed = f"{name}: {_source(annotation, owner, is_type=True)}" if annotation else name
    return f"{typed} = {_source(default, owner)}" if default else typed


def _source(node, owner, is_type=False):
    """An expression's text, with the values of the ``Literal`` types and plain constants that it names."""
    names = vars(sys.modules[owner.__module__])

    def spelt_out(found):
        value = names.get(found[0])
        if get_origin(value) is Literal:
            return f"Literal{list(get_args(value))}"
        return repr(value) if isinstance(value, str | int | float) and not is_type else found[0]

    quoted = is_type and isinstance(node, ast.Constant) and isinstance(node.value, str)
    text = re.sub(r"'[^']*'|[\w.]+", spelt_out, node.value if quoted else ast.unparse(node))
    return re.sub(r"Literal\[Literal\[(.*?)]", r"Literal[\1", text).replace("'", '"')


def _call(start, parameters, end=""):
    line = f"{start}({', '.join(parameters)}){end}"
    return (
        line
        if len(line) <= WIDTH
        else "".join([f"{start}(\n", *(f"    {one},\n" for one in parameters), f"){end}"])
    )


def _code(text):
    return f"```py\n{text}\n```"  # ruff would format a block that is marked `python`, and these are no code.


def _docstring(text):
    """Markdown blocks for a docstring's paragraphs, sections and indented examples."""
    blocks = []
    for paragraph in re.split(r"\n\n+(?=\S)", inspect.cleandoc(text or "")):
        head, body = re.fullmatch(r"(?s)(.*?)(?:\n+( {4}.*))?", paragraph).groups("")
        body = textwrap.dedent(body)
        if head in TABLES:
            items = (item.partition(":") for item in re.split(r"\n(?=\S)", body))
            cells = [(name, _prose(meaning).replace("|", r"\|")) for name, _, meaning in items]
            rows = [f"| `{name}` | {meaning} |" for name, meaning in cells]
            blocks.append("\n".join([TABLES[head], "|---|---|", *rows]))
        elif head in ("Returns:", "Yields:"):
            blocks.append(f"**{head}** {_prose(body)}")
        else:
            blocks += [_prose(head).replace("::", ":"), body and _code(body)]
    return blocks


def _prose(text):
    """One line of Markdown, in which only the code spans are markup."""
    parts = re.split(r"``(.+?)``", " ".join(text.split()))
    return "".join(
        f"`{part}`" if at % 2 else re.sub(r"([*<])", r"\\\1", part) for at, part in enumerate(parts)
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
