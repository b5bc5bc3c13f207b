"""What exporters write for speech models has one program for all sizes, which therefore serves once it is saved."""

import pickle

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import topi
from schedules import te
from tests.topi.onnx.against_onnxruntime import assert_agree, normal, theirs
from topi.onnx import load


def parsed(body, **constants):
    header = '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[k] y)'
    model = onnx.parser.parse_model(f"{header} {{ n = Shape(x) {body} }}")
    constants |= {"zero": [0], "one": [1], "two": [2]}
    model.graph.initializer.extend(numpy_helper.from_array(np.array(v), k) for k, v in constants.items())
    return model


def check_without_variants(model, lengths):
    module = pickle.loads(pickle.dumps(topi.compile(load(model), "cpu")))
    for length in lengths:
        feed = {"x": normal(length)}
        assert_agree([module(**feed)], theirs(model, feed))


def test_a_table_that_is_padded_when_short_and_cropped_when_long_serves_both():
    body = """
        over = Sub(n, five) more = Max(over, zero) under = Sub(five, n) first = Max(under, zero)
        pads = Concat<axis = 0>(more, more) wide = Pad(table, pads)
        twice = Mul(n, two) count = Sub(twice, one) last = Add(first, count) part = Slice(wide, first, last)
        tail = Slice(x, one, n) both = Concat<axis = 0>(x, tail) y = Add(part, both)
    """
    check_without_variants(parsed(body, five=[5], table=normal(9)), (1, 2, 4, 5, 6, 40))


def float_range():
    body = "s = Squeeze(n) f = Cast<to = 1>(s) r = Range(start, f, step) y = Mul(r, x)"
    return parsed(body, start=np.float32(0), step=np.float32(1))


def test_a_range_of_floats_up_to_a_size_is_as_long_as_that_size():
    assert [str(guard) for guard in load(float_range()).guards] == ["n <= 16777216"]
    check_without_variants(float_range(), (0, 1, 7))


def test_shrinking_by_a_reciprocal_undoes_a_whole_scale():
    body = "up = Resize(x, , by) y = Resize(up, , back)"
    model = parsed(body, by=np.float32([300]), back=np.float32([1 / 300]))
    graph = load(model)
    assert graph.outputs[0].shape[0] is graph.inputs[0].shape[0]
    check_without_variants(model, (1, 2, 31))


@pytest.mark.parametrize("same", ["Expand(m, n)", "Reshape(m, n)"])
def test_a_mask_is_counted_once_though_it_passes_through_a_view_that_changes_nothing(same):
    body = f"""
        m = Greater(x, level) again = {same} i = NonZero(m) j = NonZero(again)
        k = Add(i, j) f = Cast<to = 1>(k) y = Squeeze(f, zero)
    """
    assert len(load(parsed(body, level=np.float32(0))).produced) == 1


def test_a_real_signal_may_lack_the_axis_of_parts():
    body = "row = Unsqueeze(x, zero) s = STFT(row, hop, window) y = Reshape(s, all)"
    check_without_variants(parsed(body, hop=5, window=normal(20), all=[-1]), (20, 63))


def test_a_convolution_over_a_text_of_any_length_has_its_weights_as_panels():
    weight = normal(128, 64, 5)
    graph = topi.capture(lambda x: topi.conv1d(x, weight, padding=2), te.placeholder((1, 64, te.var("n"))))
    (executable,) = topi.compile(graph, "cpu")._body.program.executables
    assert "weight_packed" in executable.source and "padded_packed" not in executable.source


def test_the_last_element_of_an_axis_that_cannot_be_empty_broadcasts():
    body = """
        row = Unsqueeze(x, lead) c = Conv<pads = [1, 1], strides = [2]>(row, taps) s = Squeeze(c, lead)
        last = Slice(s, back, end) y = Sub(s, last)
    """
    model = parsed(body, lead=[0, 1], taps=normal(1, 1, 3), back=[-1], end=[2**63 - 1])
    check_without_variants(model, (1, 2, 9))


def test_a_free_size_cancels_a_product_of_sums():
    x = te.placeholder((te.var("h") // 2 + 1, te.var("w") // 2 + 1, 6))
    graph = topi.capture(lambda x: topi.reshape(x, (x.shape[0], x.shape[1], -1)), x)
    assert graph.outputs[0].shape[2] == 6 and type(graph.outputs[0].shape[2]) is int
