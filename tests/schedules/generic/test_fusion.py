"""One fuser serves a definition and a graph, so the same work gets the same kernels however it is cut up."""

import pytest

import topi
from genericfunc import Target
from schedules import schedule_auto, schedule_reduce, te
from schedules.generic import hooks
from topi.graph.transforms.fuse import fuse


def attention(q, k, v):
    return topi.matmul(topi.softmax(topi.multiply(topi.matmul(q, k), 0.25)), v)


def normalised_between_products(x, a, b):
    return topi.matmul(topi.softmax(topi.tanh(topi.matmul(x, a))), b)


def vector_through_two_layers(x, a, b):
    return topi.matmul(topi.tanh(topi.matmul(x, a)), b)


def residual_then_rows(x, w, r):
    return topi.softmax(topi.add(topi.matmul(x, w), r))


def pooled_between_products(x, w, head):
    return topi.matmul(topi.mean(topi.relu(topi.conv2d(x, w)), axis=(2, 3)), head)


def stored_shapes(outputs):
    """The shape of what each kernel writes, leaving out the operands that hooks pack."""
    stages = schedule_auto(outputs).stages
    roots = [stage for stage in stages if not stage.is_inlined and stage.attachment is None]
    return [
        stage.destinations[0].shape for stage in roots if not stage.op.name.endswith((".packed", ".operand"))
    ]


CASES = [
    ("cpu", attention, [(4, 64, 16), (4, 16, 96), (4, 96, 16)], 1),
    ("cpu", attention, [(64, 16), (16, 96), (96, 16)], 1),
    ("cuda", attention, [(4, 64, 16), (4, 16, 96), (4, 96, 16)], 1),
    ("cpu", normalised_between_products, [(64, 512), (512, 96), (96, 512)], 3),
    ("cpu", vector_through_two_layers, [(64,), (64, 96), (96, 128)], 2),
    ("cpu", pooled_between_products, [(8, 16, 6, 6), (32, 16, 1, 1), (32, 10)], 3),
    ("cpu", residual_then_rows, [(64, 32), (32, 96), (64, 96)], 2),
]


@pytest.mark.parametrize(("target", "function", "shapes", "count"), CASES)
def test_a_graph_is_cut_where_one_definition_stores(target, function, shapes, count):
    inputs = [te.placeholder(shape) for shape in shapes]
    with Target(target):
        cuts = [node.outputs[0].shape for node in fuse(topi.capture(function, *inputs)).nodes]
        assert cuts == stored_shapes(function(*inputs)) and len(cuts) == count


def test_an_epilogue_is_stored_in_place_of_the_product_that_several_passes_read():
    x, w, r = (te.placeholder((64, 64)) for _ in range(3))
    with Target("cpu"):
        product = topi.matmul(x, w)
        schedule = schedule_auto(topi.softmax(added := topi.add(product, r)))
    assert schedule[product].is_inlined and not schedule[added].is_inlined


def test_schedule_auto_fuses_a_definition_once(monkeypatch):
    fused, fuse_stages = [], hooks.fuse_stages
    monkeypatch.setattr(
        hooks, "fuse_stages", lambda schedule: fused.append(schedule) or fuse_stages(schedule)
    )
    with Target("cpu"):
        schedule = schedule_auto(topi.softmax(te.placeholder((8, 64))))
    assert fused == [schedule]


def test_an_override_gets_a_fresh_schedule_each_time_that_it_calls_the_default():
    made = []

    def twice(outs):
        with Target("reference"):
            made.append(schedule_reduce(outs))
        made.extend(schedule_reduce.fdefault(outs) for _ in range(2))
        return made[-1]

    with Target("cpu"), schedule_reduce.scoped("cpu", twice):
        schedule_auto(topi.softmax(te.placeholder((8, 64))))
    elsewhere, first, second = made
    assert len({*made}) == 3 and not elsewhere.stages[-1].is_arranged
    assert first.stages[-1].is_arranged and second.stages[-1].is_arranged
