import doctest
import inspect
from dataclasses import MISSING, fields

import pandas as pd
import pytest

import opcost
from opcost.spec.cases import ServingCase, SimulationCase, StepCase, TrainingCase
from opcost.spec.deployment import DeploymentSpec

CASES = {
    "step": StepCase,
    "serving": ServingCase,
    "simulate": SimulationCase,
    "step_timer": DeploymentSpec,
    "training": TrainingCase,
}
METHODS = [method for name, method in vars(opcost.Predictor).items() if not name.startswith("_")]


@pytest.mark.parametrize("name", CASES)
def test_a_method_takes_its_cases_fields_with_their_defaults(name):
    _, *parameters = inspect.signature(getattr(opcost.Predictor, name)).parameters.values()
    defaults = {each.name: MISSING if each.default is each.empty else each.default for each in parameters}
    assert defaults == {field.name: field.default for field in fields(CASES[name])}


@pytest.mark.parametrize("method", [*METHODS, opcost.StepTimer.__call__], ids=lambda method: method.__name__)
def test_a_method_explains_its_parameters_and_its_example_holds(method, shipped, monkeypatch):
    explained = method.__doc__ + opcost.Predictor.__doc__
    assert [name for name in inspect.signature(method).parameters if f" {name}:" not in explained] == ["self"]
    monkeypatch.setattr(opcost, "load", lambda: shipped)
    example = doctest.DocTestParser().get_doctest(
        method.__doc__, {"opcost": opcost, "pd": pd}, method.__name__, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
