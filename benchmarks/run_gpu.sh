#!/usr/bin/env bash
# Check and time the CUDA back end on a real GPU. It installs nothing, and uses the packages of $PYTHON.
# Every step runs even if an earlier one fails. Their time limits add up to less than eight minutes.
set -u
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
export PYTHONPATH=.:kernels${PYTHONPATH:+:$PYTHONPATH}

# Without this the tests would fall back on the stand-in driver, and pass.
"$python" -c 'import packedarray; packedarray.zeros(1, packedarray.int4, device="cuda")' || exit

failed=()
step() {
    local name=$1 seconds=$2
    shift 2
    printf '\n== %s\n' "$name"
    timeout "$seconds" "$@" || failed+=("$name (exit status $?)")
}

pytest=("$python" -m pytest -q -p no:cacheprovider --confcutdir=tests/cuda)
step tests 240 "${pytest[@]}" tests/cuda -m "gpu or not slow"

if command -v compute-sanitizer >/dev/null; then
    # The bindings ask the driver for functions newer than it is, which would count as API errors.
    step compute-sanitizer 110 compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1 \
        "${pytest[@]}" tests/cuda/test_cases.py tests/cuda/test_foreign_arrays.py tests/cuda/test_scatter.py \
        -m "not gpu and not slow"
else
    printf '\n== compute-sanitizer is not on the PATH, so memory accesses were not checked\n'
fi

step benchmark 110 "$python" benchmarks/gpu.py

if ((${#failed[@]})); then
    printf 'FAILED: %s\n' "${failed[@]}"
    exit 1
fi
