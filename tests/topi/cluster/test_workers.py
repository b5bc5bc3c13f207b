"""On a real cluster: two worker processes on loopback, which differ in their cores and share no folder."""

import contextlib
import json
import os
import threading
from unittest import mock

import dask
import dask.array as da
import distributed
import numpy as np
import pytest

import targets
import topi
from genericfunc import ArgumentError, InvalidValueError, PluginError, Target, generic_func, scope
from schedules import knob, te

X = np.arange(120, dtype="float32").reshape(12, 10)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    def worker(threads):
        folder = tmp_path_factory.mktemp("worker")
        environment = {
            "GENERICFUNC_NUM_THREADS": str(threads),
            "GENERICFUNC_CACHE_DIR": str(folder / "cache"),
            "GENERICFUNC_TUNING_DIR": str(folder / "tuning"),
        }
        options = {"host": "127.0.0.1", "nthreads": 1, "env": environment, "local_directory": str(folder)}
        return {"cls": distributed.Nanny, "options": {**options, "memory_limit": 2 * 10**9}}

    options = {"host": "127.0.0.1", "port": 0, "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    scheduler = {"cls": distributed.Scheduler, "options": options}
    # A nanny also sets variables in its own process, which is this one.
    with (
        mock.patch.dict(os.environ),
        # By default a cluster gives up a worker that takes 15 seconds to restart, as one does on a busy machine.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        distributed.SpecCluster({1: worker(1), 2: worker(2)}, scheduler) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        client.wait_for_workers(2, timeout=300)
        yield client


@pytest.fixture
def stepped():
    """An operator that is found in no module, with a knob."""

    @topi.operator
    def stepped(x):
        return te.compute(x.shape, lambda i: x[i] + 1)

    @stepped.register_schedule("cpu")
    def in_steps(outs):
        s = te.create_schedule(outs)
        s[outs[0]].split(outs[0].op.axis[0], knob("step", [2, 4, 8]))
        return s

    return stepped


def test_a_worker_compiles_a_kernel_once(client, double, monkeypatch):
    # What other tests have left registered travels too, and may change between calls.
    monkeypatch.setattr("topi.cluster.task_context.amendments", lambda packages: {})
    lock = threading.Lock()

    def compiles():
        return np.array(
            list(client.run(lambda: targets.stats().compiles + targets.stats().cache_hits).values())
        )

    with topi.tanh.scoped("cpu", lambda x: lock and x):  # It cannot be pickled, and no task needs it.
        scoped = scope.current_overrides()
    before = compiles()
    for worker in 2 * list(client.nthreads()):
        x = np.random.default_rng().random((40, 3))
        with scope.under(scoped):
            lazy = double(da.from_array(x, (2, 3)))
        np.testing.assert_array_equal(client.compute(lazy, workers=[worker]).result(), 2 * x)
    assert list(compiles() - before) == [1, 1]


def test_a_bare_kind_is_each_workers_own_hardware_and_options_travel(client, double):
    @double.register_kernel("cpu")
    def cores(x, *, by):
        return np.full_like(x, targets.facts(Target.current()).cores)

    def seen(target):
        with Target(target):
            lazy = double(da.ones(4, chunks=2))
        return {int(client.compute(lazy + at, workers=[each]).result()[0]) - at for at, each in workers}

    workers = list(enumerate(client.nthreads()))
    assert seen("cpu") == set(client.run(lambda: targets.facts("cpu").cores).values())
    assert seen("cpu -num-cores=7") == {7}


def test_a_worker_keeps_few_freed_arrays_for_its_memory_limit(client):
    def most_kept(chunk):
        from targets.runtime.host import HOST

        return np.full_like(chunk, HOST.pool_bytes)

    with Target("reference"):
        lazy = topi.negative(da.ones(1)).map_blocks(most_kept, meta=np.empty(0))
    assert client.compute(lazy, workers=list(client.nthreads())[:1]).result() == 2 * 10**8


def test_a_generic_function_travels_with_its_overrides(client):
    @generic_func
    def where():
        return "default"

    where.register("gpu", lambda: "gpu")

    def under(target):
        with target:
            return where()

    assert client.gather(client.map(under, [Target("cpu"), Target("cuda")])) == ["default", "gpu"]


def test_a_module_maps_over_batches_and_no_worker_compiles(client):
    weights = X[:10, :3] % 3
    module = topi.compile(topi.capture(lambda x: x @ weights, te.placeholder((te.var("n"), 10))))
    client.compute(topi.negative(da.ones(1))).result()  # The thread pool is support code, built on first use.
    before = client.run(lambda: targets.stats().compiles)
    np.testing.assert_array_equal(client.compute(module(da.from_array(X, (5, 10)))).result(), X @ weights)
    assert client.run(lambda: targets.stats().compiles) == before


def test_a_worker_that_lacks_a_plugin_or_a_module_names_it(client, python, tmp_path):
    (tmp_path / "acme_chips-1.dist-info").mkdir()
    (tmp_path / "acme_chips-1.dist-info" / "METADATA").write_text("Name: acme-chips\nVersion: 1\n")
    (tmp_path / "acme_chips-1.dist-info" / "entry_points.txt").write_text(
        "[genericfunc.plugins]\nacme = acme_kind\nreference = acme_extras\n"
    )
    (tmp_path / "acme_kind.py").write_text(
        "import genericfunc\ngenericfunc.register_kind('acme', parent='cpu')"
    )
    (tmp_path / "acme_extras.py").write_text("")
    (tmp_path / "my_operators.py").write_text("import topi\n@topi.operator\ndef same(x): return x")
    script = f"""
        import dask.array as da, distributed, genericfunc, my_operators, topi
        genericfunc.register_kind("homemade", parent="cpu")
        with distributed.Client({client.scheduler.address!r}):
            for op, kind in [(topi.exp, "acme"), (topi.exp, "reference"), (my_operators.same, "cpu"),
                             (topi.exp, "homemade")]:
                with genericfunc.Target(kind):
                    lazy = op(da.ones(4, chunks=2))
                try:
                    lazy.compute()
                except genericfunc.Error as error:
                    print(type(error).__name__, repr(str(error)))
    """
    kind, extras, module, homemade = python(script)
    assert kind.startswith("PluginError") and "'acme_kind' of the package acme-chips" in kind
    assert extras.startswith("PluginError") and "'acme_extras' of the package acme-chips" in extras
    assert module.startswith("PluginError") and "No module named 'my_operators'" in module
    assert homemade.startswith("TargetError") and "cannot make the target 'homemade'" in homemade


def test_records_are_keyed_by_the_hardware_that_measured_them(client, stepped, tmp_path, monkeypatch):
    monkeypatch.setenv("GENERICFUNC_TUNING_DIR", str(tmp_path))
    x = np.ones(64, "float32")
    reports = topi.cluster.tune(client, stepped, x, seconds=0)

    def own():
        from targets.tuning import records

        return stepped.explain(x).chosen.reason, [each.hardware for each in records.of(stepped.name)]

    told = list(client.run(own).values())
    assert all(reason == "a tuning record chose it" and len(kept) == 1 for reason, kept in told)
    here = [json.loads(line)["hardware"] for line in (tmp_path / "records.jsonl").read_text().splitlines()]
    assert len(reports) == 2 and sorted(reports) == sorted(here) == sorted(kept[0] for _, kept in told)


def test_the_trials_for_one_hardware_are_shared_out(client, stepped, tmp_path, monkeypatch):
    monkeypatch.setenv("GENERICFUNC_TUNING_DIR", str(tmp_path))
    told, before = [], client.run(lambda: targets.stats().compiles)
    options = {"target": "cpu -num-cores=1", "seconds": 600, "progress": told.append}
    (report,) = topi.cluster.tune(client, stepped, np.ones(512, "float32"), **options).values()
    assert sorted(each.knobs["step"] for each in report.trials) == [2, 4, 8]
    assert len(told) == 3 and report.best in told and not report.dropped
    after = client.run(lambda: targets.stats().compiles)
    assert sorted(after[worker] - before[worker] for worker in before) == [1, 2]


def test_tuning_refuses_what_it_cannot_do(client):
    with pytest.raises(ArgumentError, match="Client first"):
        topi.cluster.tune(topi.exp, X)
    with pytest.raises(ArgumentError, match="pass a chunk"):
        topi.cluster.tune(client, topi.exp, da.ones(3))
    with pytest.raises(InvalidValueError, match="nothing to tune"):
        topi.cluster.tune(client, topi.exp, X, target="reference")


def test_a_worker_that_dies_mid_job_costs_no_result(client, double, tmp_path):
    def dying_once(chunk, block_id):
        (tmp_path / f"{os.getpid()} {block_id}").touch()
        if len(list(tmp_path.glob(f"{os.getpid()} *"))) == 4:  # By now it holds results.
            with contextlib.suppress(FileExistsError):
                (tmp_path / "died").mkdir()
                os._exit(1)
        return chunk

    x = da.from_array(X, (1, 10)).map_blocks(dying_once, meta=X[:0, :0])
    with Target("reference"):
        lazy = topi.sum(topi.pad(double(x), ((1, 1), (0, 0))), axis=0)
    np.testing.assert_array_equal(client.compute(lazy).result(timeout=120), 2 * X.sum(axis=0))
    assert (tmp_path / "died").exists()


def test_a_worker_that_dies_while_tuning_costs_no_trial(client, stepped, tmp_path, monkeypatch):
    monkeypatch.setenv("GENERICFUNC_TUNING_DIR", str(tmp_path))

    @stepped.register_schedule("cpu", priority=1)
    def dying_once(outs):
        if knob("step", [2, 4]) == 4:
            with contextlib.suppress(FileExistsError):
                (tmp_path / "died").mkdir()
                os._exit(1)
        return te.create_schedule(outs)

    client.wait_for_workers(2, timeout=300)
    x = np.ones(8, "float32")
    (report,) = topi.cluster.tune(client, stepped, x, target="cpu -num-cores=1", seconds=600).values()
    assert [each.knobs["step"] for each in report.trials] == [2, 4] and not report.dropped
    assert (tmp_path / "died").exists()


def marking(value):
    """An override that shows that it has run."""
    return lambda x, **attributes: te.compute(x.shape, lambda i: x[i] * 0 + value)


@pytest.fixture(params=["sync", "threads", "cluster"])
def computed(request):
    scheduler = request.getfixturevalue("client") if request.param == "cluster" else request.param
    return lambda *arrays: [each[0] for each in dask.compute(*arrays, scheduler=scheduler)]


def test_the_scope_at_the_call_decides(computed, double):
    x = da.ones(4, chunks=2)
    with Target("reference"):
        plain = topi.negative(x)
        with topi.negative.scoped("reference", marking(5)), double.scoped("reference", marking(6)):
            outer, local = topi.negative(x), double(x)
            with topi.negative.scoped("reference", marking(7)):
                inner = topi.negative(x)
    bare = topi.negative(x)
    assert computed(plain, outer, local, inner) == [-1, 5, 6, 7]
    with Target("reference"), topi.negative.scoped(["cpu", "reference"], marking(8)):
        assert computed(plain, outer, bare) == [-1, 5, -1]


def test_what_a_script_does_to_an_imported_operator_reaches_its_tasks_alone(client):
    def computed():
        with Target("reference"):
            return client.compute(topi.positive(da.ones(4, chunks=2))).result()[0]

    topi.positive.register("reference", marking(3))
    try:
        assert computed() == 3
    finally:
        topi.positive.unregister("reference")
    definition, default = topi.positive.fdefault, topi.positive._own_default
    topi.positive.set_default(marking(4))
    try:
        assert computed() == 4
    finally:
        topi.positive.set_default(definition)
        topi.positive._own_default = default
    assert computed() == 1


def test_an_override_that_cannot_be_sent_fails_only_the_tasks_that_need_it(client):
    lock, x = threading.Lock(), da.ones(4, chunks=2)
    with Target("reference"), topi.negative.scoped("reference", lambda x: lock and marking(5)(x)):
        needing, other = topi.negative(x), topi.positive(x)
    assert needing.compute(scheduler="threads")[0] == 5 and client.compute(other).result()[0] == 1
    with pytest.raises(PluginError, match=r"lacks the override <lambda> of topi\.negative.*pickle"):
        client.compute(needing).result()


def test_a_task_never_computes_with_a_value_other_than_its_calls(client):
    @topi.operator
    def scaled(x):
        return te.compute(x.shape, lambda i: x[i] * gain)

    with Target("reference"):
        gain = 2.0
        first = scaled(da.ones(4, chunks=2))
        gain = 3.0
        second = scaled(da.ones(4, chunks=2))
    assert [client.compute(each).result()[0] for each in (first, second)] == [2, 3]
    assert second.compute(scheduler="sync")[0] == 3
    with pytest.raises(InvalidValueError, match="has changed since its call"):
        first.compute(scheduler="sync")


def test_a_task_notices_a_change_that_only_reorders_its_operands():
    @topi.operator
    def difference(x, y):
        a, b = (y, x) if swapped else (x, y)
        return te.compute(x.shape, lambda i: a[i] - b[i])

    swapped = False
    with Target("reference"):
        lazy = difference(da.ones(4, chunks=2), da.zeros(4, chunks=2))
    swapped = True
    with pytest.raises(InvalidValueError, match="has changed since its call"):
        lazy.compute(scheduler="sync")
