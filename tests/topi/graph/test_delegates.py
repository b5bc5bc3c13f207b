import json

import numpy as np
import pytest

import genericfunc
import topi
from genericfunc import ArgumentError, InvalidValueError, UnknownNameError
from schedules import te
from targets.errors import UnsupportedError
from tests.topi.externs import numpy_sort
from topi.graph import Delegate, SubgraphDelegate, get_delegate

genericfunc.register_kind("abacus")
opencl = pytest.mark.opencl


class Eager(Delegate):
    """Its copies are free, so it gets all that it takes."""

    latency, bandwidth = 0, float("inf")

    def refusal(self, node):
        return "it has no tanh" if node.operator is topi.tanh else None


class Abacus(SubgraphDelegate):
    """Adds and multiplies with NumPy, from a listing in JSON."""

    latency, bandwidth = 0, float("inf")

    def refusal(self, node):
        return None if node.operator in (topi.add, topi.multiply) else "it only adds and multiplies"

    def compile(self, graph):
        def word(each):
            if isinstance(each, topi.graph.Value):
                return each.name if each.constant is None else each.constant.tolist()
            return each

        steps = [
            [node.outputs[0].name, node.operator.__name__, *map(word, node.arguments.values())]
            for node in graph.nodes
        ]
        return json.dumps([[*map(word, graph.inputs)], steps, [*map(word, graph.outputs)]]).encode()

    def load(self, compiled):
        names, steps, results = json.loads(compiled)

        def run(inputs, outputs):
            assert all(each.flags.c_contiguous for each in (*inputs, *outputs))
            known = dict(zip(names, inputs, strict=True))
            for name, function, *words in steps:
                known[name] = getattr(np, function)(*(known[w] if type(w) is str else w for w in words))
            for out, name in zip(outputs, results, strict=True):
                out[...] = known[name]

        return run


def layout(module):
    return [(each.target, *each.nodes) for each in module.report().partitions]


def diamond(x):
    y = x + 1
    return (topi.tanh(y) + y * 2) * 3


@pytest.fixture
def device():
    return topi.asarray(np.zeros(1, "float32"), "opencl").device


@pytest.fixture
def log(monkeypatch, device):
    """The names of the device's methods, as they are called."""
    names = []
    for name in ("allocate", "copy_in", "start_copy_in", "start_copy_out", "launch", "staging"):

        def noting(*args, name=name, method=getattr(device, name), **kwargs):  # noqa: B008
            names.append(name)
            result = method(*args, **kwargs)
            return (lambda: (names.append("wait"), result())) if name == "start_copy_out" else result

        monkeypatch.setattr(device, name, noting, raising=False)
    return names


@opencl
def test_partitions_are_as_large_as_can_be_without_a_cycle(checked, x):
    module = checked(diamond, x, delegates=[Eager("opencl")])
    assert layout(module) == [
        ("opencl", "add", "multiply"),
        ("cpu", "tanh"),
        ("opencl", "add_1", "multiply_1"),
    ]
    report = module.report()
    assert report.refusals == {"tanh": {"opencl": "it has no tanh"}} and "it has no tanh" in str(report)
    assert [(each.name, each.destination, each.nbytes) for each in report.transfers] == [
        ("x", "opencl", 48),
        ("add", "cpu", 48),
        ("tanh", "opencl", 48),
        ("multiply_1", "cpu", 48),
    ]
    colours = {line.partition("fillcolor=")[2] for line in report.dot().splitlines() if "fillcolor" in line}
    assert len(colours) == 3
    assert {each.target for each in module.profile(x).steps} == {"cpu", "opencl", "copies"}


@opencl
def test_a_partition_is_declined_unless_it_repays_its_copies(x):
    module = topi.compile(topi.capture(diamond, x), "cpu", delegates=["opencl"])
    assert [each.target for each in module.report().partitions] == ["cpu"] and not module.report().transfers
    assert "copies would take" in module.report().refusals["add"]["opencl"]
    large = te.placeholder((2048, 2048))
    module = topi.compile(
        topi.capture(lambda a, b: a @ b, large, large), "cpu -num-cores=4", delegates=["opencl"]
    )
    (partition,) = module.report().partitions
    assert partition.target == "opencl" and "saves" in partition.reason


def test_nodes_are_pinned_and_excluded_by_name_and_by_operator(checked, x):
    slow = Abacus("abacus")
    slow.latency = 1
    module = checked(diamond, x, target="reference", delegates=[slow], pin={"add": "abacus"})
    assert layout(module)[0][:2] == ("abacus", "add") and layout(module)[-1][0] == "reference"
    module = checked(diamond, x, target="reference", delegates=[Abacus("abacus")], exclude=[topi.multiply])
    assert [each for each in layout(module) if each[0] == "abacus"] == [
        ("abacus", "add"),
        ("abacus", "add_1"),
    ]
    assert "excluded" in module.report().refusals["multiply"]["abacus"]


def test_with_split_off_a_delegate_gets_all_or_nothing(checked, x):
    slow = Abacus("abacus")
    slow.latency = 1
    module = checked(diamond, x, target="reference", delegates=[slow], split=False)
    assert len(layout(module)) == 1 and "'tanh'" in module.report().refusals["add"]["abacus"]
    module = checked(lambda x: x * x + 1, x, target="reference", delegates=[slow], split=False)
    assert layout(module) == [("abacus", "multiply", "add")]


@opencl
def test_with_split_off_the_next_delegate_is_offered_the_whole_graph(checked, x):
    module = checked(diamond, x, delegates=[Abacus("abacus"), "opencl"], split=False)
    assert [each.target for each in module.report().partitions] == ["opencl"]


@opencl
def test_what_one_delegate_declines_is_offered_to_the_next(checked, x):
    slow = Abacus("abacus")
    slow.latency = 1
    module = checked(lambda x: x * x + 1, x, delegates=[slow, Eager("opencl")])
    assert layout(module) == [("opencl", "multiply", "add")]


def test_mistakes_in_placing_are_refused(x):
    graph, delegates = topi.capture(diamond, x), [Abacus("abacus")]
    for options, kind, words in [
        ({"delegates": "opencl"}, ArgumentError, "a list"),
        ({"delegates": None}, ArgumentError, "a list"),
        ({"delegates": delegates[0]}, ArgumentError, "a list"),
        ({"exclude": topi.add}, ArgumentError, "a list"),
        ({"delegates": ["reference"]}, InvalidValueError, "own target"),
        ({"delegates": ["opencll"]}, genericfunc.TargetError, "opencl"),
        ({"delegates": delegates, "pin": {"tanhh": "abacus"}}, UnknownNameError, "tanh"),
        ({"delegates": delegates, "pin": {"add": "cuda"}}, InvalidValueError, "'abacus'"),
        ({"delegates": delegates, "pin": {"tanh": "abacus"}}, UnsupportedError, "only adds"),
        ({"delegates": delegates, "pin": {"add": "abacus"}, "split": False}, UnsupportedError, "tanh"),
        ({"delegates": delegates, "pin": {"add": "abacus"}, "exclude": ["add"]}, InvalidValueError, "both"),
        ({"delegates": delegates, "exclude": "add"}, ArgumentError, "a list"),
    ]:
        with pytest.raises(kind, match=words):
            topi.compile(graph, "reference", **options)


def test_a_plugins_subgraph_delegate_serves_any_sizes_and_layouts(agrees, normal):
    bias = normal(4)

    def model(x):
        y = (x.T * 2).T + bias
        return topi.tanh(y)[::-1] * y, y

    with get_delegate.scoped("abacus", Abacus):
        module = topi.compile(topi.capture(model, te.placeholder((te.var("n"), 4))), delegates=["abacus"])
    assert sum(each.operator == "subgraph" for each in module.report().kernels) == 3
    for n in (3, 0, 1, 50):
        agrees(module, model, normal(n, 4))


@opencl
def test_a_call_of_numpy_stays_on_the_host_with_its_reason(checked, x):
    module = checked(lambda x: numpy_sort(-x) + 1, x, delegates=[Eager("opencl")])
    assert layout(module) == [("opencl", "negative"), ("cpu", "numpy_sort"), ("opencl", "add")]
    assert "NumPy" in module.report().refusals["numpy_sort"]["opencl"]


@opencl
def test_what_a_delegates_compiler_refuses_stays_at_home(checked, x, monkeypatch):
    from targets.opencl.compiler import OpenCLCompiler

    def without_doubles(self, program, generate=OpenCLCompiler.generate):
        if "double" in (source := generate(self, program)):
            raise UnsupportedError("This device has no float64.")
        return source

    monkeypatch.setattr(OpenCLCompiler, "generate", without_doubles)
    module = checked(lambda x: topi.astype(topi.exp(x / 7), "float64") * 3, x, delegates=[Eager("opencl")])
    assert layout(module) == [("opencl", "divide", "exp"), ("cpu", "astype", "multiply")]
    assert "float64" in module.report().refusals["multiply"]["opencl"]


@opencl
def test_weights_are_copied_once_and_the_host_works_while_the_device_does(checked, normal, double, log):
    double.register_kernel("cpu", lambda x: log.append("host") or x * 2)
    weight, x = normal(16, 16), normal(4, 16)
    options = {"delegates": [Eager("opencl")], "exclude": [double, topi.add]}
    module = checked(lambda x: double(x) + topi.relu(x @ weight), x, **options)
    assert [each.nbytes for each in module.report().transfers] == [x.nbytes] * 2
    log.clear()
    module(x)
    assert log == ["start_copy_in", "launch", "start_copy_out", "host", "wait"]


@opencl
def test_a_device_as_the_target_takes_host_arrays_and_its_own(checked, normal, device):
    weight, x = normal(16, 16), normal(16, 4).T
    module = checked(lambda x: (topi.softmax(x @ weight), x), x, target="opencl")
    expected, there = module(x)[0], topi.asarray(x, "opencl")
    result, same = module(there)
    assert result.device is same.device is device and type(expected) is np.ndarray
    assert np.array_equal(result.numpy(), expected) and np.array_equal(same.numpy(), x)
    longer = topi.asarray(np.concatenate([x, x * 2]), "opencl")
    assert np.array_equal(module(longer[4:])[1].numpy(), x * 2)
    with pytest.raises(genericfunc.Error, match="opencl"):
        topi.compile(topi.capture(topi.exp, x), "cpu")(there)


@opencl
def test_a_device_hands_what_it_cannot_run_to_the_cpu_under_the_fallback_policy(checked, x):
    with topi.fallback("warn"), pytest.warns(topi.FallbackWarning, match="sort"):
        checked(lambda x: numpy_sort(-x).T, x, target="opencl")
    with topi.fallback("raise"), pytest.raises(UnsupportedError, match="sort"):
        topi.compile(topi.capture(numpy_sort, x), "opencl")


def layers(x):
    return topi.cumulative_sum(topi.cumulative_sum(x, axis=0) * 2, axis=1)


@opencl
def test_a_device_that_can_record_replays_warm_runs(device, monkeypatch, x):
    replays, launch = [], device.launch

    def record(work):
        noted = []
        with monkeypatch.context() as patch:
            patch.setattr(device, "launch", lambda *args, **kwargs: noted.append((args, kwargs)))
            work()
        return lambda: replays.append([launch(*args, **kwargs) for args, kwargs in noted])

    monkeypatch.setattr(device, "can_record", True)
    monkeypatch.setattr(device, "record", record)
    module = topi.compile(topi.capture(layers, te.placeholder((te.var("n"), 4))), "opencl")
    for step, n in enumerate([2, 2, 2, 3, 3, 2, 2, 3]):
        given = x[:n] + step
        assert np.array_equal(module(given), (given.cumsum(0) * 2).cumsum(1))
    assert len(replays) >= 4 and all(len(each) > 1 for each in replays)
    kept = [topi.asarray(x + step, "opencl") for step in range(2)]
    for there in kept * 3:
        assert np.array_equal(module(there).numpy(), (there.numpy().cumsum(0) * 2).cumsum(1))


@opencl
def test_a_run_is_ordered_after_earlier_work_on_its_arena(device, monkeypatch, x):
    module, ordered, claimed = topi.compile(topi.capture(layers, x), "opencl"), device.ordered, []
    module(there := topi.asarray(x, "opencl"))
    monkeypatch.setattr(device, "ordered", lambda views: claimed.extend(views) or ordered(views))
    module(there)
    assert module.report().arena_bytes in [each.size for each in claimed if each.dtype == "uint8"]


@pytest.mark.cuda
def test_on_cuda_a_module_replays_as_a_graph(x, monkeypatch):
    module, launches = topi.compile(topi.capture(layers, x), "cuda"), []
    module(x), module(x)
    device = topi.asarray(x, "cuda").device
    monkeypatch.setattr(device, "launch", lambda *args, **kwargs: launches.append(args))
    assert np.array_equal(module(x + 1), ((x + 1).cumsum(0) * 2).cumsum(1)) and not launches
