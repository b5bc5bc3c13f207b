"""The kind ``qemu``: the CPU's schedules and compiler for aarch64, with an emulated core as the device.

It is no child of ``cpu``, because a module runs the code of such a target in this very process.
"""

import atexit
import functools
import hashlib
import os
import re
import shutil
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

import genericfunc
import targets
from targets.cpu import threads

TRIPLE = "aarch64-linux-gnu"
PLAIN, DOTPROD, I8MM = "qemu -mcpu=cortex-a53", "qemu -mcpu=neoverse-n1", "qemu -mattr=+dotprod,+i8mm"


def obstacle():
    if all(shutil.which(each) for each in ("qemu-aarch64", f"{TRIPLE}-gcc")) and c_library().is_absolute():
        return None
    return (
        "It needs qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross. Install these Debian packages."
    )


@functools.cache
def c_library():
    return Path(subprocess.check_output([f"{TRIPLE}-gcc", "-print-file-name=libc.so"], text=True).strip())


@functools.cache
def folder():
    made = tempfile.mkdtemp(prefix="genericfunc-arm-", dir=os.environ.get("GENERICFUNC_CACHE_DIR"))
    atexit.register(shutil.rmtree, made, ignore_errors=True)
    return Path(made)


def qemu(spec):
    """The command that runs a program on the least core with the target's features. Any other instruction traps."""
    features = targets.facts(spec).features
    model = "max" if "i8mm" in features else "neoverse-n1" if "dotprod" in features else "cortex-a53"
    return ["qemu-aarch64", "-cpu", model, "-L", c_library().resolve().parents[1]]


@functools.cache
def program_of(source):
    """Builds a C file of this folder, which may include the thread pool."""
    program = folder() / Path(source).stem
    options = ["-O1", "-Wall", "-Werror", "-pthread", f"-I{threads.POOL_SOURCE.parent}", "-o", program]
    subprocess.run([f"{TRIPLE}-gcc", *options, Path(__file__).with_name(source), "-lm", "-ldl"], check=True)
    return program


def with_length(data):
    return struct.pack("q", len(data)) + bytes(data)


class Core(targets.Device):
    """Buffers stay in this process, and travel to the emulator and back with each launch."""

    def __init__(self, target):
        self.name, self.target = f"qemu for {target}", target
        self.launched = set()
        """The library and the name of each kernel that has run."""
        self.lock, self.process = threading.Lock(), None
        atexit.register(self.stop)

    def stop(self):
        """Gives the emulator's status."""
        if (process := self.process) is None:
            return None
        self.process = None
        process.communicate()
        return process.returncode

    def serves(self, target):
        return target == self.target

    def allocate(self, nbytes):
        return np.full(nbytes, 0xFF, np.uint8)  # NaN, to a kernel that reads what it has not written.

    def copy_in(self, buffer, data, *, offset=0):
        buffer[offset : offset + data.size] = data.ravel()

    def copy_out(self, data, buffer, *, offset=0):
        data[...] = buffer[offset : offset + data.size].reshape(data.shape)

    def load(self, binary, names):
        library = folder() / f"{hashlib.sha256(binary).hexdigest()}.so"
        if not library.exists():
            library.write_bytes(binary)
        return [(library, name) for name in names]

    def launch(self, kernel, arguments, *, grid=(1, 1, 1), block=(1, 1, 1)):
        buffers = {id(each.buffer): each.buffer for each in arguments if isinstance(each, targets.View)}
        message = [with_length(os.fsencode(each)) for each in kernel]
        message.append(struct.pack("qq", targets.facts(self.target).cores, len(buffers)))
        message += [with_length(b"" if each is None else each) for each in buffers.values()]
        message.append(struct.pack("q", len(arguments)))
        for each in arguments:
            if isinstance(each, targets.View):
                place = list(buffers).index(id(each.buffer))
                message.append(struct.pack("qq", place, each.offset * each.dtype.itemsize))
            else:
                message.append(struct.pack("qd" if isinstance(each, np.floating) else "qq", -1, each))
        with self.lock:
            if self.process is None:
                command = [*qemu(self.target), program_of("emulated_core.c")]
                pipe = subprocess.PIPE
                self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=folder())
            self.process.stdin.write(b"".join(message))
            self.process.stdin.flush()
            for each in buffers.values():
                if each is not None:
                    self.process.stdout.readinto(each)
            if self.process.stdout.read(1) != b"\n":
                raise targets.DeviceError(f"{kernel[1]} ended the emulator with the status {self.stop()}.")
            self.launched.add(kernel)

    def assembly(self):
        """The instructions of the libraries that have been launched, one on each line."""
        command = [
            f"{TRIPLE}-objdump",
            "-d",
            "--no-show-raw-insn",
            *{library for library, _ in self.launched},
        ]
        listing = subprocess.check_output(command, text=True)
        return "\n".join(re.findall(r"^ +[0-9a-f]+:\t(.*)$", listing, re.MULTILINE)).replace("\t", " ")


core_of = functools.cache(Core)


def register():
    """Not at import, which would add the kind to every process that only collects the tests."""
    options = {"mtriple": TRIPLE, "mcpu": str, "mattr": (), "num-cores": int}
    genericfunc.register_kind("qemu", keys=("qemu", "arm_cpu", "cpu"), attrs=options)
    targets.get_device.register("qemu", lambda target: core_of(target), name="emulated", override=True)
