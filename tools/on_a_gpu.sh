#!/usr/bin/env bash
# Runs all that needs an NVIDIA card: the CUDA tests, the OpenCL tests on that card, ONNX's cases and the GPU benchmarks.
# It installs nothing; `make gpu` does that first. The log also goes to $OUT/gpu.log.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=${OUT:-out}
mkdir -p "$out"
exec > >(tee "$out/gpu.log") 2>&1

nvidia-smi --query-gpu=name,driver_version --format=csv,noheader || exit 1
"$python" -c 'import sys; from targets.machine import why_unavailable; sys.exit(why_unavailable("cuda"))' || exit 1
# The tests and the peers use cuBLAS, cuRAND and cuSPARSE, which the driver and our extras do not bring.
"$python" -c 'from cupy_backends.cuda.libs import cublas, curand, cusparse' || {
  echo "Run pip install 'cupy-cuda13x[ctk]', or 'cupy-cuda12x[ctk]' if that is your CuPy."
  exit 1
}

# Containers often have the driver's OpenCL library, and no file that names it.
if ! ls /etc/OpenCL/vendors/nvidia* >/dev/null 2>&1; then
  OCL_ICD_VENDORS=$(mktemp -d)
  export OCL_ICD_VENDORS
  echo libnvidia-opencl.so.1 > "$OCL_ICD_VENDORS/nvidia.icd"
fi

status=0
"$python" -m pytest -q -n 8 -m "cuda or opencl" || status=1
"$python" tools/onnx_cases.py --target cuda --jobs 8 || status=1
"$python" -m benchmarks gpu || status=1
exit $status
