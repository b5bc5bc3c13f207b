"""The functions of CUDA's runtime and driver that CuPy calls, under their own names."""

import ctypes
import functools
import itertools
from ctypes import POINTER, c_char_p, c_int, c_uint
from ctypes import c_uint64 as Address

from tests.simulator import cards
from tests.simulator.abi import CudaError, Status, export, redirect, say
from tests.simulator.cards import PINNED, current, this_thread
from tests.simulator.kernels import Kernel, Module
from tests.simulator.streams import Capture, Event, Mode, Stream

__all__ = ["redirect", "stream_at"]

Handle = Size = Address
_PER_THREAD_STREAM = 2
_PROPERTIES_BYTES = 1008  # Of a cudaDeviceProp, in CUDA 13.
_MAX_THREADS_PER_BLOCK, _SHARED_SIZE_BYTES, _MAX_DYNAMIC_SHARED_SIZE_BYTES = 0, 1, 8
_handles: dict[int, object] = {}
_numbers = itertools.count(0x1000, 16)


def _new_handle(thing: object) -> int:
    _handles[handle := next(_numbers)] = thing
    return handle


def _find(handle: int, kind: type):
    if not isinstance(thing := _handles.get(handle), kind):
        raise CudaError(Status.INVALID_HANDLE)
    return thing


def _destroy(handle: int, kind: type):
    _find(handle, kind)
    return _handles.pop(handle)


def stream_at(handle: int) -> Stream:
    """The lowest handles mean a stream of the current card."""
    if handle > _PER_THREAD_STREAM:
        return _find(handle, Stream)
    card = current()
    if handle < _PER_THREAD_STREAM:
        return card.streams[0]
    if card not in this_thread.streams:
        this_thread.streams[card] = Stream(card.streams)
    return this_thread.streams[card]


def _wait(stream: Stream, mark: int) -> None:
    stream.run(mark)
    cards.card_of(stream).report_fault()


# Cards


@export
def cudaDriverGetVersion(out: POINTER(c_int)):
    out[0] = 13000


@export
def cudaGetDeviceCount(out: POINTER(c_int)):
    out[0] = len(cards.visible())


@export
def cudaGetDevice(out: POINTER(c_int)):
    out[0] = cards.CARDS.index(current())


@export
def cudaSetDevice(index: c_int):
    this_thread.index = cards.CARDS.index(cards.card_at(index))


@export
def cudaGetDeviceProperties(out: Address, index: c_int):
    from cuda.bindings import runtime

    properties = runtime.cudaDeviceProp(_ptr=ctypes.memset(out, 0, _PROPERTIES_BYTES))
    for name, value in cards.card_at(index).properties().items():
        setattr(properties, name, value)


@export
def cudaDeviceGetAttribute(out: POINTER(c_int), attribute: c_int, index: c_int):
    from cuda.bindings import runtime

    out[0] = 0
    for name, value in cards.card_at(index).attributes().items():
        if getattr(runtime.cudaDeviceAttr, f"cudaDevAttr{name}") == attribute:
            out[0] = value


@export
def cudaDeviceSynchronize():
    for stream in current().streams:
        if stream.capture:
            raise stream.capture.invalidate(Status.CAPTURE_UNSUPPORTED)
    current().run_all()
    current().report_fault()


@export
def cudaGetLastError():
    """Each call has already returned its own."""


@export
def cuCtxGetCurrent(out: POINTER(Handle)):
    out[0] = 1 + cards.CARDS.index(current())


@export
def cuGetErrorName(status: c_int, out: POINTER(Address)):
    out[0] = ctypes.addressof(_text_of(status))


@export
def cuGetErrorString(status: c_int, out: POINTER(Address)):
    out[0] = ctypes.addressof(_text_of(status))


@functools.cache
def _text_of(status: int) -> ctypes.Array:
    return ctypes.create_string_buffer(f"CUDA_ERROR_{Status(status).name}".encode())


# Memory


@export
def cudaMalloc(out: POINTER(Address), size: Size):
    cards.check_unsafe_call()
    out[0] = current().heap.allocate(size)


@export
def cudaFree(address: Address):
    if address:
        cards.check_unsafe_call()
        card = cards.holder_of(address) or current()
        card.run_all()
        card.heap.free(address)


@export
def cudaHostAlloc(out: POINTER(Address), size: Size, flags: c_uint):
    cards.check_unsafe_call()
    out[0] = PINNED.allocate(size)


@export
def cudaFreeHost(address: Address):
    cards.check_unsafe_call()
    for card in cards.CARDS:
        card.run_all()
    PINNED.free(address)


@export
def cudaMemGetInfo(free: POINTER(Size), total: POINTER(Size)):
    heap = current().heap
    free[0], total[0] = heap.capacity - heap.used, heap.capacity


class _PointerAttributes(ctypes.Structure):
    _fields_ = (("type", c_int), ("device", c_int), ("device_pointer", Address), ("host_pointer", Address))


@export
def cudaPointerGetAttributes(out: POINTER(_PointerAttributes), address: Address):
    if card := cards.holder_of(address):
        out[0] = (2, cards.CARDS.index(card), address, 0)
    elif PINNED.blocks.holds(address):
        out[0] = (1, this_thread.index, address, address)
    else:
        out[0] = (0, -2, 0, address)


def _is_on_a_card(address: int, size: int) -> bool:
    card = cards.holder_of(address)
    if card and size and not card.heap.arrays.holds(address, size):
        say(f"a copy or a fill of {size} bytes at {address:#x} is not within one array.")
        raise CudaError(Status.INVALID_VALUE)
    return card is not None


@export
def cudaMemcpyAsync(to: Address, source: Address, size: Size, direction: c_int, handle: Handle):
    """Memory that is not pinned is read before this returns, and is written before it returns."""
    stream, ends = stream_at(handle), (_is_on_a_card(source, size), _is_on_a_card(to, size))
    if size and ends != {1: (False, True), 2: (True, False), 3: (True, True)}.get(direction, ends):
        raise CudaError(Status.INVALID_VALUE)
    data = source if ends[0] or PINNED.blocks.holds(source) else ctypes.string_at(source, size)
    stream.add(functools.partial(ctypes.memmove, to, data, size))
    if not ends[1] and not PINNED.blocks.holds(to):
        _wait(stream, stream.mark())


@export
def cudaMemcpy(to: Address, source: Address, size: Size, direction: c_int):
    cudaMemcpyAsync(to, source, size, direction, 0)
    cudaStreamSynchronize(0)


@export
def cudaMemsetAsync(address: Address, value: c_int, size: Size, handle: Handle):
    if size and not _is_on_a_card(address, size):
        raise CudaError(Status.INVALID_VALUE)
    stream_at(handle).add(functools.partial(ctypes.memset, address, value, size))


@export
def cudaMemset(address: Address, value: c_int, size: Size):
    cudaMemsetAsync(address, value, size, 0)


# Streams and events


@export
def cudaStreamCreateWithFlags(out: POINTER(Handle), flags: c_uint):
    out[0] = _new_handle(Stream(current().streams, is_blocking=not flags & 1))


@export
def cudaStreamCreateWithPriority(out: POINTER(Handle), flags: c_uint, priority: c_int):
    cudaStreamCreateWithFlags(out, flags)


@export
def cudaStreamCreate(out: POINTER(Handle)):
    cudaStreamCreateWithFlags(out, 0)


@export
def cudaStreamDestroy(handle: Handle):
    """Its work still runs."""
    stream = _destroy(handle, Stream)
    stream.is_destroyed, stream.capture = True, None


@export
def cudaStreamGetFlags(handle: Handle, out: POINTER(c_uint)):
    out[0] = not stream_at(handle).is_blocking


@export
def cudaStreamSynchronize(handle: Handle):
    stream = stream_at(handle)
    cards.check_unsafe_call()
    _wait(stream, stream.mark())


@export
def cudaStreamQuery(handle: Handle):
    stream = stream_at(handle)
    cards.check_unsafe_call()
    stream.poll(stream.mark())


@export
def cudaStreamWaitEvent(handle: Handle, event: Handle, flags: c_uint):
    _find(event, Event).hold_back(stream_at(handle))


@export
def cudaEventCreateWithFlags(out: POINTER(Handle), flags: c_uint):
    out[0] = _new_handle(Event(current().streams[0]))


@export
def cudaEventDestroy(handle: Handle):
    _destroy(handle, Event)


@export
def cudaEventRecord(handle: Handle, stream: Handle):
    _find(handle, Event).record(stream_at(stream))


def _event_for_the_host(handle: int) -> Event:
    event = _find(handle, Event)
    event.check_outside_a_capture()
    cards.check_unsafe_call()
    return event


@export
def cudaEventSynchronize(handle: Handle):
    event = _event_for_the_host(handle)
    _wait(event.stream, event.mark)


@export
def cudaEventQuery(handle: Handle):
    event = _event_for_the_host(handle)
    event.stream.poll(event.mark)


# Graphs


@export
def cudaStreamBeginCapture(handle: Handle, mode: c_int):
    stream = stream_at(handle)
    if stream is stream.peers[0]:
        raise CudaError(Status.CAPTURE_UNSUPPORTED)
    if stream.capture:
        raise CudaError(Status.ILLEGAL_STATE)
    stream.capture = Capture(Mode(mode))


@export
def cudaStreamIsCapturing(handle: Handle, out: POINTER(c_int)):
    stream = stream_at(handle)
    if any(peer.capture for peer in stream.joined()):
        raise CudaError(Status.CAPTURE_IMPLICIT)
    out[0] = 1 + stream.capture.is_invalid if stream.capture else 0


@export
def cudaStreamEndCapture(handle: Handle, out: POINTER(Handle)):
    stream = stream_at(handle)
    if (capture := stream.capture) is None:
        raise CudaError(Status.ILLEGAL_STATE)
    for peer in stream.peers:
        if peer.capture is capture:
            peer.capture = None
    if capture.is_invalid:
        _drop(capture)
        raise CudaError(Status.CAPTURE_INVALIDATED)
    out[0] = _new_handle(capture)


def _drop(capture: Capture) -> None:
    capture.references -= 1
    if not capture.references and capture.destructors:
        current().run_all()  # Its launches end first.
        for destructor in capture.destructors:
            destructor()


@export
def cuStreamGetCaptureInfo_v2(
    handle: Handle, status: POINTER(c_int), number: POINTER(Address), graph: POINTER(Handle),
    nodes: POINTER(Address), count: POINTER(Size),
):  # fmt: skip
    cudaStreamIsCapturing(handle, status)
    if (capture := stream_at(handle).capture) and graph:
        number[0], graph[0] = capture.number, _new_handle(capture)
    if capture and nodes:
        capture.last_node.value = len(capture.work)
        nodes[0], count[0] = ctypes.addressof(capture.last_node), bool(capture.work)


@export
def cuUserObjectCreate(
    out: POINTER(Handle), pointer: Address, destructor: Address, count: c_uint, flags: c_uint
):
    out[0] = _new_handle(functools.partial(ctypes.CFUNCTYPE(None, Address)(destructor), pointer))


@export
def cuGraphRetainUserObject(graph: Handle, owner: Handle, count: c_uint, flags: c_uint):
    """Only where the graph takes over the one reference."""
    if (count, flags) != (1, 1):
        raise CudaError(Status.NOT_SUPPORTED)
    _find(graph, Capture).destructors.append(_destroy(owner, functools.partial))


@export
def cuThreadExchangeStreamCaptureMode(mode: POINTER(c_int)):
    mode[0], this_thread.mode = this_thread.mode, Mode(mode[0])


@export
def cudaGraphInstantiate(out: POINTER(Handle), graph: Handle):
    out[0] = _new_handle(capture := _find(graph, Capture))
    capture.references += 1


@export
def cudaGraphLaunch(graph: Handle, handle: Handle):
    stream = stream_at(handle)
    if stream.capture:
        raise stream.capture.invalidate(Status.CAPTURE_UNSUPPORTED)
    for work in _find(graph, Capture).work:
        stream.add(work)


@export
def cuGraphExecKernelNodeSetParams_v2(graph: Handle, node: Handle, given: Address):
    """Launches of the graph that are already queued stay as they are."""
    from cuda.bindings import driver

    work, new = _find(graph, Capture).work, driver.CUDA_KERNEL_NODE_PARAMS_v2(_ptr=given)
    if not 0 < node <= len(work) or new.extra or int(new.kern) or int(new.ctx):
        raise CudaError(Status.INVALID_VALUE)
    sizes = (tuple(getattr(new, f"{part}Dim{axis}") for axis in "XYZ") for part in ("grid", "block"))
    values = ctypes.cast(new.kernelParams, POINTER(Address))
    work[node - 1] = _find(int(new.func), Kernel).prepare(*sizes, new.sharedMemBytes, values)


@export
def cudaGraphDestroy(graph: Handle):
    _drop(_destroy(graph, Capture))


@export
def cudaGraphExecDestroy(graph: Handle):
    cards.check_unsafe_call()
    _drop(_destroy(graph, Capture))


# Kernels


@export
def cuModuleLoadData(out: POINTER(Handle), image: Address):
    out[0] = _new_handle(Module(image))


@export
def cuModuleUnload(handle: Handle):
    cards.check_unsafe_call()
    module = _destroy(handle, Module)
    for key in [key for key, held in _handles.items() if isinstance(held, Kernel) and held.module is module]:
        del _handles[key]


@export
def cuModuleGetFunction(out: POINTER(Handle), handle: Handle, name: c_char_p):
    module = _find(handle, Module)
    if (entry := module.translation.entries.get(name.decode())) is None:
        raise CudaError(Status.NOT_FOUND)
    out[0] = _new_handle(Kernel(module, name.decode(), entry, cards.STATIC_SHARED_BYTES - entry.shared_bytes))


@export
def cuModuleGetGlobal(out: POINTER(Address), size: POINTER(Size), handle: Handle, name: c_char_p):
    module = _find(handle, Module)
    if (place := module.translation.globals.places.get(name.decode())) is None:
        raise CudaError(Status.NOT_FOUND)
    out[0] = module.globals + place.start
    if size:
        size[0] = len(place)


@export
def cuFuncGetAttribute(out: POINTER(c_int), attribute: c_int, handle: Handle):
    kernel = _find(handle, Kernel)
    known = {
        _MAX_THREADS_PER_BLOCK: kernel.max_threads,
        _SHARED_SIZE_BYTES: kernel.entry.shared_bytes,
        _MAX_DYNAMIC_SHARED_SIZE_BYTES: kernel.max_dynamic_bytes,
    }
    if attribute not in known:
        raise CudaError(Status.NOT_SUPPORTED)
    out[0] = known[attribute]


@export
def cuFuncSetAttribute(handle: Handle, attribute: c_int, value: c_int):
    kernel = _find(handle, Kernel)
    if attribute != _MAX_DYNAMIC_SHARED_SIZE_BYTES:
        raise CudaError(Status.NOT_SUPPORTED)
    if not 0 <= value <= kernel.module.card.opt_in_shared_bytes - kernel.entry.shared_bytes:
        raise CudaError(Status.INVALID_VALUE)
    kernel.max_dynamic_bytes = value


@export
def cuLaunchKernel(
    function: Handle,
    grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
    block_x: c_uint, block_y: c_uint, block_z: c_uint,
    dynamic_bytes: c_uint, handle: Handle, given: POINTER(Address),
):  # fmt: skip
    kernel, stream = _find(function, Kernel), stream_at(handle)
    if not kernel.module.card is cards.card_of(stream) is current():
        raise CudaError(Status.INVALID_HANDLE)
    stream.add(kernel.prepare((grid_x, grid_y, grid_z), (block_x, block_y, block_z), dynamic_bytes, given))
