"""Finds the edges in a photograph with one definition, on every target that works here.

python examples/photo_edges.py [PHOTO] [--out out/edges.png]
"""

import argparse
import statistics
import timeit
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

import targets
import topi
from genericfunc import Target, generic_func
from schedules import te

LUMA = (0.299 / 255, 0.587 / 255, 0.114 / 255)
BLUR = (1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16)
SAMPLING = 8


@generic_func
def strong_edge(ins, outs):
    """The extern step: a library call on the target's own arrays, here NumPy's or CuPy's."""
    outs[0][...] = np.percentile(ins[0], 98)


@strong_edge.register("opencl")
def strong_edge_through_the_host(ins, outs):
    outs[0].set(np.asarray(np.percentile(ins[0].get(), 98), np.float32))


@topi.operator(shapes="h w 3")
def edges(photo):
    h, w, _ = photo.shape

    def at(image, i, j):
        return image[te.maximum(te.minimum(i, h - 1), 0), te.maximum(te.minimum(j, w - 1), 0)]

    def sobel(i, j):
        dx = sum(
            k * (at(blurred, i + d, j + 1) - at(blurred, i + d, j - 1)) for d, k in ((-1, 1), (0, 2), (1, 1))
        )
        dy = sum(
            k * (at(blurred, i + 1, j + d) - at(blurred, i - 1, j + d)) for d, k in ((-1, 1), (0, 2), (1, 1))
        )
        return te.sqrt(dx * dx + dy * dy)

    grey = te.compute(
        (h, w), lambda i, j: sum(photo[i, j, c].astype("float32") * k for c, k in enumerate(LUMA)), "grey"
    )
    across = te.compute(
        (h, w), lambda i, j: sum(k * at(grey, i, j + d - 2) for d, k in enumerate(BLUR)), "across"
    )
    blurred = te.compute(
        (h, w), lambda i, j: sum(k * at(across, i + d - 2, j) for d, k in enumerate(BLUR)), "blurred"
    )
    slope = te.compute((h, w), sobel, "slope")
    few = ((h + SAMPLING - 1) // SAMPLING, (w + SAMPLING - 1) // SAMPLING)
    sample = te.compute(few, lambda i, j: slope[i * SAMPLING, j * SAMPLING], "sample")
    white = te.extern((), [sample], strong_edge, "white")
    return te.compute((h, w), lambda i, j: te.minimum(slope[i, j] / te.maximum(white, 1e-3), 1), "edges")


def edges_in_numpy(photo):
    h, w, _ = photo.shape
    grey = photo.astype(np.float32) @ np.float32(LUMA)
    padded = np.pad(grey, ((0, 0), (2, 2)), "edge")
    padded = np.pad(sum(k * padded[:, d : d + w] for d, k in enumerate(BLUR)), ((2, 2), (0, 0)), "edge")
    padded = np.pad(sum(k * padded[d : d + h] for d, k in enumerate(BLUR)), 1, "edge")
    dx, dy = padded[:, 2:] - padded[:, :-2], padded[2:] - padded[:-2]
    dx, dy = dx[:-2] + 2 * dx[1:-1] + dx[2:], dy[:, :-2] + 2 * dy[:, 1:-1] + dy[:, 2:]
    slope = np.sqrt(dx * dx + dy * dy)
    return np.minimum(slope / max(np.percentile(slope[::SAMPLING, ::SAMPLING], 98), 1e-3), 1)


def milliseconds(function, photo):
    return 1000 * statistics.median(timeit.repeat(lambda: function(photo), number=1, repeat=15))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", help="an image file; by default, one that scikit-image ships")
    parser.add_argument("--out", type=Path, default=Path("out/edges.png"))
    options = parser.parse_args()
    try:
        photo = (
            np.asarray(Image.open(options.photo).convert("RGB"))
            if options.photo
            else skimage.data.astronaut()
        )
    except OSError as error:
        parser.error(f"cannot read the photo: {error}")

    expected, numpy_time = edges_in_numpy(photo), milliseconds(edges_in_numpy, photo)
    print(f"A photograph of {photo.shape[1]} x {photo.shape[0]}. NumPy takes {numpy_time:.2f} ms.")
    pictures = []
    for kind, problem in targets.diagnose().items():
        if problem is not None:
            print(f"\n== {kind}: skipped. {problem}")
            continue
        with Target(kind):
            pictures.append(edges(photo))
            speed = "simulated, so not timed"
            if "Simulator" not in targets.facts().model:
                time = milliseconds(edges, photo)
                speed = f"{time:.2f} ms, {numpy_time / time:.2f} x NumPy's speed"
            print(f"\n== {kind}: {speed}, largest difference {np.abs(pictures[-1] - expected).max():.1e}")
            print(edges.explain(photo))
            print(f"the extern step runs {strong_edge.explain([], []).chosen.name}")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((255 * pictures[0]).round().astype(np.uint8)).save(options.out)
    print(f"\nWrote {options.out}")


if __name__ == "__main__":
    main()
