"""Stored models keep their answers while ops change."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import opcost
from opcost.features.matrix import shape_features
from opcost.features.ops import OPS, revisions
from opcost.features.ops.gemm import Gemm
from opcost.hardware.gpus import Gpu

FIXTURES = Path(__file__).parents[1] / "fixtures"
PINNED = FIXTURES / "op_revisions.json"
FORMATS = ["export_format_1", "export_format_2"]
GPU = Gpu(name="pinned", memory_gib=80, mem_bw_gb_s=3000, bf16_tflops=900, fp8_tflops=1800, sm_count=120)
LABELS = {"phase": "context", "part": "recurrence"}


def formula_values(op):
    """The mean log of each term and feature over a fixed spread of shapes."""
    values = {}
    for dtype in ("bf16", "fp8"):
        shape = dict(op.any_shape())
        shape |= {name: dtype if name.endswith("type") else LABELS.get(name, shape[name]) for name in op.labels}
        for position, name in enumerate(op.numbers):
            shape[name] = 2.0 ** (1 + (np.arange(40) * (2 * position + 1) + position) % (11 + position)) + position % 2
        columns = op.terms(shape, GPU).by_name() | shape_features(op, shape, GPU)
        columns |= {f"variant.{number}": column for number, column in enumerate(op.variant(shape))}
        for name, column in columns.items():
            values[name] = values.get(name, 0) + float(np.log(np.abs(column) + 1e-12).mean())
    return values


@pytest.mark.parametrize("op", [*OPS.values(), *revisions.RETIRED], ids=lambda op: f"{op.name}-{op.revision}")
def test_no_revision_changes_its_formulas(op):
    pinned = json.loads(PINNED.read_text())
    values = formula_values(op)
    key = f"{op.name} {op.revision}"
    assert key in pinned, f"add to {PINNED.name}: {json.dumps({key: values})}"
    assert {name: values.get(name) for name in pinned[key]} == pytest.approx(pinned[key], abs=1e-6)


def test_no_revision_is_dropped():
    for key in json.loads(PINNED.read_text()):
        name, revision = key.split()
        assert revisions.op_at(name, int(revision)) is not None, key


def assert_answers_as_stored(fixture, only_op=None):
    predictor = opcost.load(FIXTURES / fixture)
    expected = pd.read_csv(FIXTURES / f"{fixture}.csv")
    for _, rows in expected[expected.op_name == only_op if only_op else slice(None)].groupby("op_name"):
        answers = predictor.ops(rows.drop(columns=["predicted_ms", "high_ms"]).dropna(axis=1, how="all"))
        assert answers.predicted_ms.tolist() == pytest.approx(rows.predicted_ms.tolist(), rel=1e-4)
        assert answers.high_ms.tolist() == pytest.approx(rows.high_ms.tolist(), rel=1e-4)


@pytest.mark.parametrize("fixture", FORMATS)
def test_a_stored_export_answers_as_it_did(fixture):
    assert_answers_as_stored(fixture)


class GrownGemm(Gemm):
    def terms(self, shape, gpu):
        terms = super().terms(shape, gpu)
        terms.serial["new_term"] = 1.0
        return terms

    def features(self, shape, gpu):
        return {"new_feature": shape["m"] + shape["n"], **super().features(shape, gpu)}


class ChangedGemm(Gemm):
    revision = 2

    def terms(self, shape, gpu):
        return super().terms({**shape, "k": 3 * shape["k"]}, gpu)

    def features(self, shape, gpu):
        return {}


@pytest.mark.parametrize("fixture", FORMATS)
def test_an_op_may_gain_terms_and_features(monkeypatch, fixture):
    monkeypatch.setitem(OPS, "gemm", GrownGemm())
    assert_answers_as_stored(fixture, "gemm")


@pytest.mark.parametrize("fixture", FORMATS)
def test_a_retired_revision_serves_the_models_that_were_fitted_with_it(monkeypatch, fixture):
    monkeypatch.setitem(OPS, "gemm", ChangedGemm())
    monkeypatch.setattr(revisions, "RETIRED", (Gemm(),))
    assert_answers_as_stored(fixture, "gemm")


@pytest.mark.parametrize(
    ("newer", "fragment"), [(ChangedGemm(), "revision 2"), (GrownGemm(), "reads 'serial.new_term'")]
)
def test_a_model_with_newer_formulas_says_so(cli, monkeypatch, toy_gemm, newer, fragment):
    toy_gemm.to_csv("gemm.csv", index=False)
    with monkeypatch.context() as later:
        later.setitem(OPS, "gemm", newer)
        assert cli("fit gemm.csv --dtype bf16 --gpu l4 --out own").code == 0
    cli("estimate ops gemm.csv --dtype bf16 --gpu l4 --predictor own").assert_refused("newer release", fragment)
