"""Every public function is documented, and its example runs."""

import doctest
import inspect

import pytest
import torch

import bsdegen_fast
from bsdegen_fast import data, evaluation, training


def collect_public_objects():
    objects = {}
    for module in (bsdegen_fast, data, evaluation, training):
        for name in module.__all__:
            objects[name] = getattr(module, name)
    return objects


PUBLIC_OBJECTS = collect_public_objects()
FUNCTION_NAMES = [name for name, value in PUBLIC_OBJECTS.items() if inspect.isfunction(value)]
NAMES_WITH_EXAMPLES = [name for name, value in PUBLIC_OBJECTS.items() if ">>>" in (value.__doc__ or "")]


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_docstring_has_args_returns_and_example(name):
    docstring = inspect.getdoc(PUBLIC_OBJECTS[name])
    for heading in ("Args:", "Returns:", "Example:"):
        assert heading in docstring


@pytest.mark.parametrize("name", NAMES_WITH_EXAMPLES)
def test_docstring_example_runs(name, tmp_path, monkeypatch, no_plots):
    monkeypatch.chdir(tmp_path)
    namespace = PUBLIC_OBJECTS | {"torch": torch}
    example = doctest.DocTestParser().get_doctest(PUBLIC_OBJECTS[name].__doc__, namespace, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0
