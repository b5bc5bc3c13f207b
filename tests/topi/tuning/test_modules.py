"""Tuning a graph. The clock is a table, so that no test depends on the machine's speed."""

import numpy as np
import pytest

import topi
from schedules import knob, te
from targets.tuning import records
from topi.core.arguments import Arguments
from topi.graph.transforms import module_knobs
from topi.tuning.race import Contender, Laps, Race
from topi.tuning.search import measurer_for

RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((24, 32), "f"), RANDOM.standard_normal((32, 32), "f")
WIDE = RANDOM.standard_normal((5, 512), "f")


@pytest.fixture(autouse=True)
def own_records(monkeypatch, tmp_path):
    monkeypatch.setenv("GENERICFUNC_TUNING_DIR", str(tmp_path))


@pytest.fixture
def clock(monkeypatch):
    """Maps a knob and its value to the time of a module with them, and ``whole`` to that of a call. The rest take 1."""
    table = {}

    def seconds(contender):
        chosen = (pair for knobs in contender.knobs.wanted.values() for pair in knobs.items())
        return min((table[pair] for pair in chosen if pair in table), default=1.0)

    def by_steps(self, first, second, _):
        self._check(second)
        return [Laps(each.steps, np.full((9, len(each.steps)), seconds(each))) for each in (first, second)]

    def by_calls(self, first, second, _):
        return np.ones(9), np.full(9, table.get("whole", seconds(second)))

    monkeypatch.setattr(Race, "by_steps", by_steps)
    monkeypatch.setattr(Race, "by_calls", by_calls)
    return table


def sources(module):
    return [step.executable.source for step in module._body.program.steps]


def row_sums(x):
    return topi.sum(topi.exp(x), axis=1) + 1


@pytest.mark.parametrize("rows", [5, te.var("n")])
def test_the_knobs_of_a_fused_kernel_are_recorded_and_a_later_compile_takes_them(clock, rows, monkeypatch):
    clock["row vectors", 2] = 0.5
    graph = topi.capture(row_sums, te.placeholder((rows, 512)))
    untuned, report = topi.compile(graph), topi.tune(graph, WIDE, seconds=600)
    ((name, value),) = report.best.knobs.items()
    assert (name.split()[0], name.split(": ")[1], value) == ("exp_sum_add", "row vectors", 2)
    monkeypatch.setattr(
        records, "_own", {}
    )  # As in another process, the file is read and the graph is made again.
    tuned = topi.compile(topi.capture(row_sums, te.placeholder((rows, 512))))
    assert sources(tuned) != sources(untuned)
    np.testing.assert_allclose(tuned(WIDE), untuned(WIDE), rtol=1e-5)


def test_what_is_no_faster_as_a_whole_is_not_kept_and_undoes_an_earlier_record(clock):
    clock["row vectors", 2] = 0.5
    graph = topi.capture(row_sums, WIDE)
    untuned = sources(topi.compile(graph))
    assert topi.tune(graph, WIDE, seconds=600).best.knobs
    assert topi.tune(graph, WIDE, seconds=0).best.knobs  # It goes on from the record.
    clock["whole"] = 1.01
    report = topi.tune(graph, WIDE, seconds=0)
    assert report.best is report.trials[0] and sources(topi.compile(graph)) == untuned


def test_a_record_serves_no_other_graph(clock):
    clock["row vectors", 2] = 0.5
    other = topi.capture(row_sums, WIDE[:4])
    untuned = sources(topi.compile(other))
    topi.tune(topi.capture(row_sums, WIDE), WIDE, seconds=600)
    assert sources(topi.compile(other)) == untuned


@pytest.fixture
def doubled():
    operator = topi.operator(lambda x: te.compute(x.shape, lambda *at: x(*at) * 2))

    @operator.register("cpu", cost=2)
    def by_adding(x):
        return te.compute(x.shape, lambda *at: x(*at) + x(*at))

    @operator.register("cpu", cost=3)
    def wrongly(x):
        return te.compute(x.shape, lambda *at: x(*at) * 2.1)

    return operator


def test_another_implementation_is_chosen_and_a_wrong_one_is_dropped(clock, doubled):
    clock["implementation", "cpu:by_adding"], clock["implementation", "cpu:wrongly"] = 0.5, 0.1
    graph = topi.capture(lambda x: doubled(x) + 1, X)
    report = topi.tune(graph, x=X, seconds=600)
    assert list(report.best.knobs.values()) == ["cpu:by_adding"]
    assert ["it is wrong" in trial.problem for trial in report.dropped] == [True]
    assert "by_adding" in str(topi.compile(graph).report())


def test_a_layout_is_chosen(clock, monkeypatch):
    x, w = RANDOM.standard_normal((1, 8, 6, 6), "f"), RANDOM.standard_normal((8, 8, 1, 1), "f")
    graph = topi.capture(lambda x: topi.conv2d(topi.relu(topi.conv2d(x, w)), w), x)
    clock["channels last in float32[1, 8, 6, 6]", False] = 0.5
    monkeypatch.setattr("topi.tuning.modules._GraphSearch.tune_kernels", lambda *_: None)
    untuned, report = topi.compile(graph), topi.tune(graph, x, seconds=600)
    assert report.best.knobs == {f"{module_knobs.PASSES}: channels last in float32[1, 8, 6, 6]": False}
    tuned = topi.compile(graph)
    assert sources(tuned) != sources(untuned)
    np.testing.assert_allclose(tuned(x), untuned(x), atol=1e-4)


def test_winograd_is_tried_where_it_was_not_estimated_to_be_faster(clock, monkeypatch):
    x, w = RANDOM.standard_normal((1, 16, 8, 8), "f"), RANDOM.standard_normal((16, 16, 3, 3), "f")
    graph = topi.capture(lambda x: topi.conv2d(x, w, padding=1), x)
    clock["winograd points", 4] = 0.5
    monkeypatch.setattr("topi.overrides.winograd._WORTHWHILE", 0)
    monkeypatch.setattr("topi.tuning.modules._GraphSearch.tune_kernels", lambda *_: None)
    untuned, report = topi.compile(graph), topi.tune(graph, x, seconds=600)
    tuned = topi.compile(graph)
    assert list(report.best.knobs.values()) == [4] and not report.dropped
    assert "winograd" in str(tuned.report()) and "winograd" not in str(untuned.report())
    np.testing.assert_allclose(tuned(x), untuned(x), atol=1e-3)


def test_a_kernel_that_fails_is_told_from_the_others_in_its_candidate(clock):
    def scheduled(widths):
        operator = topi.operator(
            lambda x: te.compute(x.shape, lambda *at: x(*at) * 2), name=f"split{widths[1]}"
        )

        @operator.register_schedule("cpu")
        def split(outs):
            s = te.create_schedule(outs)
            s[outs[0]].split(outs[0].op.axis[1], knob("width", widths))
            return s

        return operator

    good, bad = scheduled([4, 8]), scheduled([4, -1])
    report = topi.tune(topi.capture(lambda x: good(bad(x)), X), X, seconds=600)
    assert [list(trial.knobs.values()) for trial in report.dropped] == [[-1]]
    assert any(trial.seconds and list(trial.knobs.values()) == [8] for trial in report.trials)


def test_an_operators_own_record_leaves_a_kernel_with_packed_weights_alone():
    graph = topi.capture(lambda x: topi.relu(x @ W), X)
    untuned, report = sources(topi.compile(graph)), topi.tune(topi.matmul, X, W, seconds=0)
    (record,) = records.of(topi.matmul.name)
    tiles = measurer_for(topi.matmul, Arguments((X, W), {}), 0)
    other = tiles.lower(tiles.space.first[0]).choices["tile"][1]
    assert other != report.best.knobs["tile"]
    record.knobs["tile"] = other
    assert sources(topi.compile(graph)) == untuned


def test_a_record_of_some_graph_makes_jit_compile_no_more_variants(clock):
    topi.tune(topi.capture(row_sums, WIDE), WIDE, seconds=0)

    @topi.jit
    def scaled(x):
        return topi.reshape(x, (x.shape[0], 2, 16)).T * x.shape[0]

    for rows in range(2, 9):
        assert np.array_equal(scaled(X[:rows]), X[:rows].reshape(rows, 2, 16).T * rows)
    assert len(scaled._first_calls) <= 2


def test_inputs_that_the_graph_does_not_take_are_refused():
    with pytest.raises(topi.ShapeError):
        topi.tune(topi.capture(row_sums, WIDE), X)


def test_a_race_times_every_step_and_whole_calls_of_both_modules():
    graph = topi.capture(lambda x: topi.exp(x @ W) @ W, X)
    first, second = (Contender(topi.compile(graph)._body, module_knobs.ModuleKnobs({})) for _ in range(2))
    race = Race(first, [X])
    for laps in race.by_steps(first, second, 0):
        assert laps.samples.shape == (7, len(laps.steps)) and (laps.samples > 0).all()
    assert all((times > 0).all() for times in race.by_calls(first, second, 0))
