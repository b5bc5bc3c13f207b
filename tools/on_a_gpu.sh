#!/usr/bin/env bash
# tools/on_a_gpu.sh [PART ...] runs what needs an NVIDIA card, from a bare checkout and with no network.
# docs/hardware.md says what the machine must have. With no PART it runs all of these:
#
#   first         the back end's own tests, and the demo
#   tests         every CUDA test
#   opencl        the OpenCL tests, on NVIDIA's driver
#   onnx          ONNX's node cases
#   models        MiniLM and ResNet-50, with random weights, against ONNX Runtime
#   bench         operators beside CuPy and PyTorch
#   bench-models  the two models beside PyTorch
#
# The checks (tests, opencl, onnx and models) run side by side. The other parts are timed, so each runs alone.
# Each is stopped after $LIMIT seconds (540), and leaves $OUT/PART.log (in out/gpu) and a line in $OUT/summary.txt.
#
# tools/on_a_gpu.sh wheels [PYTHON_VERSION] is for a machine with a network. It fetches the small packages that the
# other machine may lack into .whl, which must travel with the checkout.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3} out=${OUT:-out/gpu} site=$PWD/build/gpu-site
jobs=${JOBS:-$((($(nproc) + 1) / 2))}
all_parts=(first tests opencl onnx models bench bench-models)

fetch_wheels() {
  local wanted platforms=()
  mapfile -t wanted < <("$python" -c '
import tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
print(*project["dependencies"], *project["optional-dependencies"]["opencl"], sep="\n")')
  for glibc in 2014 _2_17 _2_24 _2_27 _2_28; do platforms+=(--platform "manylinux${glibc}_$(uname -m)"); done
  rm -rf .whl
  "$python" -m pip download -q --disable-pip-version-check --only-binary :all: --dest .whl "${platforms[@]}" \
    ${1:+--python-version "$1"} "${wanted[@]}" pytest pytest-xdist setuptools || return
  rm .whl/numpy-*  # It is large, and CuPy brings it.
  du -sh .whl
}

# Builds the project, and puts its entry points and the wheels that the machine lacks in a folder of their own.
set_up() {
  local missing pip=("$python" -m pip install -q --disable-pip-version-check --root-user-action ignore --no-index
    --no-deps --no-build-isolation --no-compile --upgrade --target "$site")
  mapfile -t missing < <("$python" -c '
import importlib.metadata, pathlib
for wheel in pathlib.Path(".whl").glob("*.whl"):
    name = wheel.name.partition("-")[0]
    # An old setuptools cannot read pyproject.toml, and an old ml_dtypes rounds the least powers of two wrongly.
    if name in ("setuptools", "ml_dtypes") or not any(importlib.metadata.distributions(name=name)):
        print(wheel)')
  rm -rf "$site"
  export PYTHONPATH=$PWD:$site${PYTHONPATH:+:$PYTHONPATH}
  [ ${#missing[@]} = 0 ] || "${pip[@]}" "${missing[@]}" || return
  "$python" -c 'import attrs, ml_dtypes, msgspec, platformdirs, pytest, rich, setuptools, xdist' || {
    echo "Run 'tools/on_a_gpu.sh wheels $("$python" -V | grep -oE '3\.[0-9]+')' where there is a network, and bring .whl along."
    return 1
  }
  # The extensions are optional, and without them the benchmarks would time the paths in Python.
  "${pip[@]}" --editable . && "$python" -c 'import genericfunc._hitpath, targets.cpu._pool, targets.runtime._launcher'
}

# Else its tests would be skipped, and the part would seem to pass.
require() {
  "$python" -c '
import sys, targets
from targets.machine import why_unavailable
sys.exit(why_unavailable(sys.argv[1]) or print(sys.argv[1], "is", targets.facts(sys.argv[1]).model))' "$1"
}

run_tests() {
  "$python" -m pytest -q -n "$jobs" --max-worker-restart 100 --tb short "$@"
}

run_part() {
  if [ "$1" = opencl ]; then
    # Containers often have NVIDIA's OpenCL library, and no file that names it.
    mkdir -p "$site/vendors" && echo libnvidia-opencl.so.1 > "$site/vendors/nvidia.icd"
    export OCL_ICD_VENDORS=${OCL_ICD_VENDORS:-$site/vendors}
    require opencl || return
  else
    require cuda || return
  fi
  case $1 in
    first)
      nvidia-smi 2>/dev/null
      "$python" -m pip list --disable-pip-version-check | grep -iE '^(cupy|cuda|nvidia-cuda|numpy|onnx|torch )'
      "$python" examples/photo_edges.py
      run_tests -m cuda tests/targets/cuda tests/simulator tests/examples/test_photo_edges.py ;;
    tests) run_tests -m cuda ;;
    models) "$python" tools/onnx_models.py minilm-untrained resnet50-untrained --target cuda ;;
    onnx) "$python" tools/onnx_cases.py --target cuda --jobs "$jobs" ;;
    opencl) run_tests -m opencl ;;
    bench) "$python" -m benchmarks gpu ;;
    bench-models) "$python" -m benchmarks gpu_models ;;
  esac
}

if [ "${1:-}" = wheels ]; then
  fetch_wheels "${2:-}"
  exit
fi
parts=("${@:-${all_parts[@]}}")
for part in "${parts[@]}"; do
  [[ " ${all_parts[*]} " = *" $part "* ]] || { echo "There is no part '$part'. The parts are: ${all_parts[*]}."; exit 2; }
done
mkdir -p "$out"
# JAX would take most of the card's memory in each process that imports it.
export JAX_PLATFORMS=cpu PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 python jobs site
export -f require run_tests run_part
set_up > >(tee "$out/${parts[0]}.log") 2>&1 || exit

# Gives a part's outcome as its status, and as a line of the summary.
attempt() {
  local start=$SECONDS outcome
  # An interruption, so that pytest still reports what it found.
  timeout --signal INT --kill-after 20 "${LIMIT:-540}" bash -c 'run_part "$0"' "$1" > "$out/$1.log" 2>&1
  case $? in
    0) outcome=passed ;;
    124 | 137) outcome="ran out of time" ;;
    *) outcome=failed ;;
  esac
  cat "$out/$1.log"
  echo "$1: $outcome, in $((SECONDS - start)) s" | tee -a "$out/summary.txt"
  [ "$outcome" = passed ]
}

status=0 checks=() timed=()
for part in "${parts[@]}"; do
  case $part in
    first) attempt first || status=1 ;;
    bench*) timed+=("$part") ;;
    *) checks+=("$part") ;;
  esac
done
running=()
for part in "${checks[@]}"; do
  OMP_NUM_THREADS=1 attempt "$part" &
  running+=($!)
done
for process in "${running[@]}"; do wait "$process" || status=1; done
for part in "${timed[@]}"; do attempt "$part" || status=1; done
exit $status
