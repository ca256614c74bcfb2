"""`help()` on each public name gives its parameters, its result and an example that runs."""

import dataclasses
import doctest
import inspect
import pydoc
import re
import subprocess
import sys

import matplotlib
import pandas as pd
import pytest

import gdfast
from tests.estimators.models import EACH_ESTIMATOR, base_data, make


def is_ours(function):
    return function.__module__.partition(".")[0] == "gdfast"


def walk(owner, path):
    """gdfast's own functions and classes in a module's `__all__`, and those classes' methods."""
    for name in owner.__all__ if inspect.ismodule(owner) else dir(owner):
        member = inspect.unwrap(getattr(owner, name)) if name[0] != "_" else None
        if inspect.ismodule(member):
            yield from walk(member, f"{path}.{name}")
        elif inspect.isclass(member) and inspect.ismodule(owner):
            yield f"{path}.{name}", member
            yield from walk(member, f"{path}.{name}")
        elif (inspect.isfunction(member) or inspect.ismethod(member)) and is_ours(member):
            yield f"{path}.{name}", member


def docstring(member):
    """A method that overrides another shares its description. A class never does."""
    return inspect.cleandoc(member.__doc__) if inspect.isclass(member) else inspect.getdoc(member)


def sections(member):
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", docstring(member) or "", flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def entries(section):
    """The type of each name that has a description below it."""
    found = re.findall(r"^([*\w][*\w, ]*?)(?: : (.+))?\n    \S", section, re.M)
    return {name.lstrip("*"): kind for names, kind in found for name in names.split(", ")}


PUBLIC = dict(walk(gdfast, "gdfast"))
#: Each docstring once, under the first path that shows it.
DISTINCT = list({docstring(member): path for path, member in reversed(PUBLIC.items())}.values())


def test_the_walk_reaches_every_kind_of_name():
    assert set(PUBLIC) >= {
        "gdfast.minimize",
        "gdfast.DivergenceError",
        "gdfast.Lasso.path",
        "gdfast.SGDClassifier.predict_proba",
        "gdfast.losses.exp",
        "gdfast.losses.Huber.value",
        "gdfast.schedules.Cosine.rate",
    }


@pytest.mark.parametrize("path", PUBLIC)
def test_parameters_and_results_are_described(path):
    member = PUBLIC[path]
    found = sections(member)
    assert re.match(r".+\n\n", docstring(member) or ""), "it needs a summary of one line"
    assert not re.search(r"^\{.*\}$", docstring(member), re.M), "a placeholder is left"
    if member is gdfast.ConvergenceWarning:  # Its constructor is Python's own.
        return
    signature = inspect.signature(member)
    parameters = {name: each for name, each in signature.parameters.items() if name != "self"}
    is_record = inspect.isclass(member) and "Parameters" not in found
    if is_record and (dataclasses.is_dataclass(member) or issubclass(member, tuple)):
        assert set(entries(found.get("Attributes", ""))) >= set(parameters)
        return
    described = entries(found.get("Parameters", ""))
    assert list(described) == list(parameters)
    for name, parameter in parameters.items():
        kind, _, default = described[name].partition(", default=")
        assert kind or parameter.kind is parameter.VAR_KEYWORD, f"{name} has no type"
        assert "array" not in kind or "shape" in kind, f"{name} has no shape"
        assert (eval(default, {}) if default else parameter.empty) == parameter.default, name
    if not inspect.isclass(member) and signature.return_annotation is not None:
        assert re.match(r"\S.*\n    \S", found.get("Returns", "")), "it needs a Returns section"


@pytest.mark.parametrize("path", DISTINCT)
def test_the_example_runs(path):
    """In an empty namespace, so that it can be pasted."""
    matplotlib.use("agg")
    example = sections(PUBLIC[path]).get("Examples", "")
    test = doctest.DocTestParser().get_doctest(example, {"__name__": "__main__"}, path, None, 0)
    options = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
    failed, attempted = doctest.DocTestRunner(optionflags=options).run(test)
    assert attempted
    assert not failed


@EACH_ESTIMATOR
def test_fitted_attributes_are_described(name):
    model = make(name)
    X, y = base_data(model)
    model.fit(pd.DataFrame(X, columns=["a", "b", "c"]), y)
    fitted = {attribute for attribute in vars(model) if attribute.endswith("_")}
    assert set(entries(sections(type(model))["Attributes"])) == fitted


@EACH_ESTIMATOR
def test_tools_find_the_source_and_the_shared_descriptions(name):
    cls = getattr(gdfast, name)
    assert f"class {name}(" in inspect.getsource(cls)
    collected = doctest.DocTestFinder().find(inspect.getmodule(cls))
    assert any(test.name.endswith(f".{name}") and test.examples for test in collected)
    model = cls().fit(*base_data(cls()))
    assert "fit_intercept" in model._repr_html_()
    model._doc_link_module = "gdfast"  # Where there is a link, the docstring supplies tooltips.
    assert "None is where the data lies" in model._repr_html_()
    shown = pydoc.render_doc(cls)
    assert "A non-negative weight for each row" in shown
    assert "{X" not in shown


def test_estimators_import_without_docstrings():
    script = "import gdfast; print(gdfast.Ridge(2.0))"
    assert (
        subprocess.check_output([sys.executable, "-OO", "-c", script]).strip()
        == b"Ridge(alpha=2.0)"
    )
