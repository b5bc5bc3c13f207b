"""DLPack with a device whose library, like CuPy, makes no copies and knows nothing of read-only arrays."""

import attrs
import numpy as np
import pytest

import targets
from genericfunc import InvalidValueError, Target
from schedules import schedule_injective, te
from targets.runtime import dlpack
from targets.runtime.host import HOST, HostDevice

METAL = 8, 0


class Foreign:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, *, copy=None, **request):
        if copy:
            raise BufferError("It makes no copies.")
        return self.array.__dlpack__(**request)

    def __dlpack_device__(self):
        return METAL


class Card(HostDevice):
    name, is_host = "card", False

    def copy_out(self, data, buffer, *, offset=0):
        HOST.copy_out(data, buffer, offset=offset)

    def wrap(self, view):
        return Foreign(HOST.wrap(attrs.evolve(view, readonly=False)))


CARD = Card()


def on_card(array):
    return attrs.evolve(HOST.unwrap(array), device=CARD)


@pytest.fixture
def importer():
    with targets.import_dlpack.scoped(
        "metal", lambda x: attrs.evolve(on_card(np.from_dlpack(x)), readonly=False)
    ):
        yield


def test_a_vendor_takes_arrays_under_dlpacks_name_for_its_device(importer):
    view = dlpack.take(Foreign(np.arange(3)))
    assert view.device is CARD and view.shape == (3,) and not view.readonly


def test_a_read_only_array_from_a_device_is_no_output(importer):
    x = te.placeholder((3,), "float64")
    y = te.compute((3,), lambda i: x[i] + 1)
    with Target("reference"):
        kernel = targets.build(schedule_injective(y), [x, y])
    frozen = np.zeros(3)
    frozen.flags.writeable = False
    with pytest.raises(InvalidValueError, match="read-only"):
        kernel(np.zeros(3), Foreign(frozen))


def test_a_read_only_view_on_a_device_is_given_as_read_only():
    given = dlpack.Exported(attrs.evolve(on_card(np.arange(3)), readonly=True))
    assert not np.from_dlpack(given).flags.writeable


@pytest.mark.parametrize("request_", [{"copy": True}, {"dl_device": (1, 0)}])
def test_a_copy_that_is_asked_for_is_made_and_marked_as_one(request_):
    x = np.arange(3)
    given = dlpack.Exported(on_card(x))
    capsule = given.__dlpack__(max_version=(1, 0), **request_)
    assert dlpack._opened(capsule)[1].flags == 2
    copy = np.from_dlpack(type("Holder", (), {"__dlpack__": lambda self, **request: capsule})())
    assert copy.tolist() == [0, 1, 2] and not np.shares_memory(copy, x)


def test_a_negative_stride_is_given_rightly_where_the_library_divides_it_as_unsigned(monkeypatch):
    def as_older_cupy(self, **request):
        capsule = self.array.__dlpack__(**request)
        dlpack._opened(capsule)[0].strides[0] = self.array.strides[0] % 2**64 // self.array.itemsize
        return capsule

    monkeypatch.setattr(Foreign, "__dlpack__", as_older_cupy)
    capsule = dlpack.Exported(on_card(np.zeros((3, 2), "float32")[::-1])).__dlpack__()
    assert dlpack._opened(capsule)[0].strides[:2] == [-2, 1]


@pytest.mark.parametrize("spoil", ["no capsule", "used", "version 2"])
def test_a_capsule_that_cannot_be_read_is_refused(spoil):
    capsule = np.arange(3).__dlpack__(max_version=(1, 0))
    given = type(
        "Given", (), {"__dlpack__": lambda *_, **__: capsule, "__dlpack_device__": lambda _: (1, 0)}
    )()
    if spoil == "no capsule":
        capsule = None
    elif spoil == "used":
        np.from_dlpack(given)
    else:
        dlpack._opened(capsule)[1].major = 2
    with pytest.raises(dlpack.ExchangeError, match=r"no unused capsule|DLPack 2\."):
        dlpack.take(given)
