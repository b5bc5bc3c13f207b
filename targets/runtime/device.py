"""What a back end implements to hold arrays and run kernels: a few operations over opaque buffers."""

import abc
import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import numpy as np
import numpy.typing as npt

from genericfunc import Target

if TYPE_CHECKING:
    from targets.runtime.executable import Shortcut


@attrs.frozen(eq=False)
class View:
    """Where an array's elements lie in one of a device's buffers."""

    device: "Device"
    """The device that holds them."""
    buffer: Any
    """What that device's `allocate` or `unwrap` gave. The framework never looks inside it."""
    shape: tuple[int, ...]
    """The length of each axis."""
    dtype: np.dtype[Any]
    """NumPy's, in the machine's byte order."""
    strides: tuple[int, ...]
    """In elements; any may be negative or zero."""
    offset: int = 0
    """Of the first element, in elements."""
    owner: object = None
    """Keeps the buffer alive: the framework's storage, or the array that was unwrapped."""
    readonly: bool = False
    """Whether it may not be an output."""

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def span(self) -> tuple[int, int]:
        """The first element of the buffer that the view touches, and one past the last."""
        if not self.size:
            return self.offset, self.offset
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return (
            self.offset + sum(reach for reach in reaches if reach < 0),
            self.offset + sum(reach for reach in reaches if reach > 0) + 1,
        )

    @property
    def is_contiguous(self) -> bool:
        """Whether it is row-major, with no gaps."""
        return has_strides(self, None)

    @property
    def is_dense(self) -> bool:
        """Whether it is contiguous with its axes in some order."""
        step = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size != 1 and stride != step:
                return False
            step *= size
        return True


class Spec(NamedTuple):
    """The shape, dtype and layout of an array, without its data."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...] | None = None
    """In elements; None for row-major."""

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, also if it is row-major."""
        return contiguous_strides(self.shape) if self.strides is None else self.strides


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides, in elements, of a row-major array."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def has_strides(view: View, strides: Sequence[int] | None) -> bool:
    """Whether `view` lies as `strides` say; None stands for row-major."""
    wanted = contiguous_strides(view.shape) if strides is None else strides
    steps = zip(view.shape, view.strides, wanted, strict=True)
    return all(size == 1 or a == b for size, a, b in steps) or not view.size


def is_broadcast(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether some of the elements share their memory for want of a stride."""
    if 0 not in strides or 0 in shape:
        return False
    return any(size > 1 and not step for size, step in zip(shape, strides, strict=True))


class Device(abc.ABC):
    """One place where kernels run. Its methods may be called from several threads at once.

    The framework checks arguments, pools memory and skips empty launches and copies, so a device need not.
    Every call but `wrap`, `unwrap`, `locate`, `serves`, `lacks` and `free` is made inside `ordered`.
    """

    name: str
    """How messages call it, such as ``cuda:0``."""
    target: Target
    """The target that arrays on this device run on when none is in scope."""
    is_host: bool = False
    """Whether it is this process's own memory, as NumPy sees it. A back end's own device leaves this False."""
    pool_bytes: int = 256 << 20
    """How much freed memory the framework may keep for reuse; 0 if the device has a pool of its own."""
    can_record: bool = False
    """Whether `record` is worth calling."""
    shortcut: "type[Shortcut] | None" = None
    """Internal: what repeats a small call on the library's own arrays with less overhead."""

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A new buffer; `nbytes` is at least 1. Raises `OutOfMemoryError` when there is no room."""

    def free(self, buffer: Any) -> None:  # noqa: B027
        """Gives a buffer back. By default, dropping the last reference to it is enough.

        Work on it may still be queued. A garbage collection may call this in the middle of any other method.
        """

    @abc.abstractmethod
    def copy_in(self, buffer: Any, data: npt.NDArray[np.uint8], *, offset: int = 0) -> None:
        """Writes `data` at a byte offset. The caller may change `data` as soon as this returns."""

    @abc.abstractmethod
    def copy_out(self, data: npt.NDArray[np.uint8], buffer: Any, *, offset: int = 0) -> None:
        """Fills `data` from a byte offset, after the work that was queued before."""

    def staging(self, nbytes: int) -> npt.NDArray[np.uint8]:
        """Host memory that the device can copy from and to while the caller goes on. The array keeps it alive."""
        return np.empty(nbytes, np.uint8)

    def start_copy_in(
        self, buffer: Any, data: npt.NDArray[np.uint8], *, offset: int = 0
    ) -> Callable[[], None]:
        """Queues `copy_in` in order with launches, starts the queue, and gives the function that waits for the copy.

        `data` is a contiguous part of what `staging` gave, and the caller leaves it alone until it has waited.
        That function may be called outside `ordered`, from any thread, and any number of times.
        """
        self.copy_in(buffer, data, offset=offset)
        return lambda: None

    def start_copy_out(
        self, data: npt.NDArray[np.uint8], buffer: Any, *, offset: int = 0
    ) -> Callable[[], None]:
        """As `start_copy_in`, for `copy_out`."""
        self.copy_out(data, buffer, offset=offset)
        return lambda: None

    def overlap_copy_in(
        self, buffer: Any, data: npt.NDArray[np.uint8], *, offset: int = 0
    ) -> Callable[[], None]:
        """As `start_copy_in`, but the copy need not wait for earlier launches. Later ones wait for it.

        `buffer` came from `allocate`, and no queued work uses it.
        """
        return self.start_copy_in(buffer, data, offset=offset)

    def overlap_copy_out(
        self, data: npt.NDArray[np.uint8], buffer: Any, *, offset: int = 0
    ) -> Callable[[], None]:
        """As `start_copy_out`, but later launches need not wait for the copy. It waits for all earlier ones.

        `buffer` came from `allocate`, and nothing writes to it until the caller has waited.
        """
        return self.start_copy_out(data, buffer, offset=offset)

    @abc.abstractmethod
    def load(self, binary: bytes, names: Sequence[str]) -> Sequence[Any]:
        """The named kernels of what the compiler made, in a form that `launch` takes."""

    @abc.abstractmethod
    def launch(
        self,
        kernel: Any,
        arguments: Sequence[View | np.generic],
        *,
        grid: tuple[int, int, int] = (1, 1, 1),
        block: tuple[int, int, int] = (1, 1, 1),
    ) -> None:
        """Queues a kernel on `grid` blocks of `block` threads.

        A view stands for its first element, which the kernel may read as another type of the same width.
        A scalar is an int64, a float32 or a float64, which the kernel converts to its parameter's type.
        """

    def record(self, work: Callable[[], None]) -> Callable[[], None] | None:
        """A function that queues again the launches that `work` makes; or None, if they cannot be recorded now.

        `work` only calls this device's `launch`, and nothing runs while it does. A replay has the same addresses
        and scalars, and goes to the caller's stream. The caller keeps the buffers alive, and replays inside an
        `ordered` of them all.
        """
        return None

    def amend(self, replay: Callable[[], None], start: int, work: Callable[[], None]) -> bool:
        """Puts the launches of `work` in place of as many in a recording, from the one numbered `start`.

        `replay` came from `record`, and the new launches differ from the old only in their addresses. Replays that
        are already queued keep the old ones. After False, which means that it cannot, the recording is not used again.
        """
        return False

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all queued work."""

    def wrap(self, view: View) -> Any:
        """The device library's own array on the same memory, which keeps `view.owner` alive."""
        return view

    def unwrap(self, array: Any) -> View | None:
        """The view of one of the library's own arrays on this device; None for anything else."""
        return array if isinstance(array, View) and array.device is self else None

    def locate(self, view: View) -> tuple[Hashable, int]:
        """An address space, and the address there of the buffer's first byte: enough to tell overlap."""
        return id(view.buffer), 0

    def serves(self, target: Target) -> bool:
        """Whether `target`, which is of this device's kind or a child of it, names this device."""
        return (target.index or 0) == (self.target.index or 0)

    def lacks(self, requires: Sequence[str]) -> list[str]:
        """Those of a `Compiler.requires` that this device does not have. It uses no compiler."""
        return []

    def ordered(self, views: Sequence[View]) -> contextlib.AbstractContextManager[object]:
        """Inside, work goes to the caller's stream, after whatever is pending on `views`."""
        return contextlib.nullcontext()

    def stream(self) -> Hashable:
        """Names the queue that work goes to now. Pooled memory is reused only on the queue that used it."""
        return None

    def __repr__(self) -> str:
        return f"<device {self.name}>"
