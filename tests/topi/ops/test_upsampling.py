import numpy as np
import pytest

import topi
from genericfunc import Target
from schedules import te
from targets.tuning import records
from topi.dispatch.select import Candidates

X = np.random.default_rng(0).standard_normal((2, 3, 5, 7)).astype("float32")


def chosen(*args, **options):
    with Target("cpu"):
        return topi.interpolate.explain(*args, **options).chosen.name


@pytest.mark.parametrize(
    "options",
    [
        {"scale_factor": (7, 3.0)},
        {"size": (5, 42), "mode": "nearest-exact"},
        {"scale_factor": 2, "mode": "bilinear", "recompute_scale_factor": True},
        {"size": (15, 7), "mode": "bicubic", "align_corners": False},
    ],
)
def test_whole_scales_have_an_implementation_that_agrees_with_the_definition(options):
    with Target("reference"):
        wanted = topi.interpolate(X, **options)
    assert chosen(X, **options) == "upsample"
    np.testing.assert_allclose(topi.interpolate(X, **options), wanted, atol=1e-5, strict=True)


def test_other_calls_keep_the_definition():
    assert chosen(X, scale_factor=2.05) == chosen(X, (10, 15)) == chosen(X, (5, 7)) == "interpolate"
    assert chosen(X, None, 2, "bilinear", True) == chosen(X, None, 2, "area") == "interpolate"
    assert chosen(X, None, 2, coordinates="align_corners") == "interpolate"
    topi.interpolate.register_schedule("cpu", te.create_schedule)
    try:
        assert chosen(X, scale_factor=2) == "interpolate"
    finally:
        topi.interpolate.unregister("cpu", "create_schedule")


@pytest.mark.parametrize(("winner", "name"), [("cpu:mine", "mine"), ("definition", "upsample")])
def test_a_record_that_never_measured_it_still_decides_for_a_users_override(monkeypatch, winner, name):
    cost = 2.0 if name == "mine" else 0.5
    topi.interpolate.register("cpu", topi.interpolate.fdefault, name="mine", cost=cost)
    try:
        with Target("cpu") as target:
            call = Candidates(topi.interpolate, target, [te.placeholder(X.shape), None, 2], {})
            (digest, shapes), measured = call.problem, ["cpu:mine", "definition"]
            record = records.Record(
                operator="topi.interpolate",
                structure=digest,
                hardware=call.hardware(),
                shapes=shapes,
                implementation=winner,
                knobs={},
                seconds=1.0,
                measured=measured,
            )
        monkeypatch.setattr(records, "of", lambda _: [record])
        assert chosen(X, None, 2) == name
    finally:
        topi.interpolate.unregister("cpu", "mine")
