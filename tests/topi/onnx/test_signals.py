import numpy as np
import pytest

from tests.topi.onnx.evaluating import assert_close, compiled, drawn, result
from topi.onnx import InferenceError


def parts(z):
    return np.stack([z.real, z.imag], -1)


def joined(x):
    return x[..., 0] + 1j * x[..., 1]


@pytest.mark.parametrize("length", [1, 7, 12, 13, 128, 11 * 13 * 2])
def test_a_signal_is_cut_or_padded_to_any_length(length):
    x = drawn(2, 12, 2, dtype="float64")
    assert_close(result("DFT", x, length), parts(np.fft.fft(joined(x), length)), "float64", 1e-12)


@pytest.mark.parametrize("length", [None, 4, 9, 20])
def test_inverse_and_one_sided_transforms(length):
    z, x = drawn(2, 6, 2), drawn(2, 6, 1)
    assert_close(result("DFT", z, length, inverse=1), parts(np.fft.ifft(joined(z), length)))
    assert_close(result("DFT", x, length, onesided=1), parts(np.fft.rfft(x[..., 0], length)))
    assert_close(result("DFT", z, length, inverse=1, onesided=1), np.fft.irfft(joined(z), length)[..., None])


def test_the_default_axis_changed_in_opset_20():
    x = drawn(1, 3, 4, 2)
    assert_close(result("DFT", x, opset=17), parts(np.fft.fft(joined(x), axis=1)))
    assert_close(result("DFT", x, opset=20), parts(np.fft.fft(joined(x), axis=2)))


def test_lengths_may_be_symbolic():
    window = np.hanning(12).astype("float32")
    whole, framed = (
        compiled("DFT", ["batch", "n", 1], onesided=1),
        compiled("STFT", ["batch", "n", 1], 5, window),
    )
    for x in (drawn(1, 12, 1), drawn(2, 23, 1)):
        frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 12, 1)[:, ::5]
        assert_close(whole(x), parts(np.fft.rfft(x[..., 0])))
        assert_close(framed(x), parts(np.fft.rfft(frames * window)))


def test_a_frame_is_the_whole_signal_by_default():
    x = drawn(1, 6, 2)
    assert_close(result("STFT", x, 2, onesided=0), parts(np.fft.fft(joined(x)))[:, None])


def test_mel_filters_are_triangles_that_meet_at_their_peaks():
    weights = result("MelWeightMatrix", 4, 128, 16000, 100.0, 8000.0)
    peaks = weights.argmax(0)
    assert weights.shape == (65, 4) and (weights.max(0) == 1).all() and (np.diff(peaks) > 0).all()
    np.testing.assert_allclose(weights.sum(1)[peaks[0] : peaks[-1]], 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("DFT", [drawn(1, 4, 3)], {}, "last axis of size"),
        ("DFT", [drawn(1, 4, 2)], {"onesided": 1}, "1 for real"),
        ("DFT", [drawn(1, 4, 1), 0], {}, "at least 1"),
        ("DFT", [drawn(1, 4, 1), None, -1], {}, "cannot be transformed"),
        ("STFT", [drawn(1, 4, 1), 0], {}, "at least 1"),
        ("STFT", [drawn(1, 4, 1), 1, None, 5], {}, "shorter than one frame"),
        ("STFT", [drawn(1, 4, 1), 1, drawn(2), 3], {}, "need a window"),
    ],
)
def test_bad_input_is_refused(op_type, inputs, attributes, message):
    with pytest.raises(InferenceError, match=message):
        result(op_type, *inputs, **attributes)


def test_the_first_and_last_bins_of_a_real_signal_are_exactly_real():
    assert not result("DFT", drawn(3, 20, 1), onesided=1)[:, [0, 10], 1].any()
