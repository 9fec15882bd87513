#!/usr/bin/env bash
# Time and check the CUDA back end on a real GPU. It installs nothing, and uses the packages of $PYTHON.
# Every step runs even if an earlier one fails. Their time limits add up to less than ten minutes.
# The figures go to $FIGURES as Markdown. Arguments go to benchmarks/gpu.py.
set -u -o pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
figures=${FIGURES:-build/gpu.md}
export PYTHONPATH=.:kernels${PYTHONPATH:+:$PYTHONPATH}
mkdir -p "$(dirname "$figures")" && : >"$figures" || exit

failed=()
step() {
    local name=$1 seconds=$2
    shift 2
    printf '\n== %s\n' "$name" >&2
    timeout "$seconds" "$@"
}
fail() { failed+=("$1 (exit status $?)"); }

# Each part has a process of its own, as one faulting kernel spoils its context for all that follow.
measure() { step "$1" "$2" "$python" -m benchmarks.gpu "$1" "${@:3}" | tee -a "$figures" || fail "$1"; }

measure versions 20
has_gpu=$((${#failed[@]} == 0))
measure scatter 75 "$@"
measure bulk 60 "$@"
measure everyday 60 "$@"
measure small 20 "$@"
measure life 25 "$@"

pytest=("$python" -m pytest -q -p no:cacheprovider --confcutdir=tests/cuda)
if ((!has_gpu)); then
    printf '\n== The tests were left out: with no GPU they would run on the stand-in driver, and pass\n'
else
    step "tests that need the card" 60 "${pytest[@]}" tests/cuda -m gpu || fail "tests that need the card"
    step tests 170 "${pytest[@]}" tests/cuda -m "not gpu and not slow" || fail tests
    if command -v compute-sanitizer >/dev/null; then
        # The bindings ask the driver for functions newer than it is, which would count as API errors.
        step compute-sanitizer 80 compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1 \
            "${pytest[@]}" tests/cuda/test_{cases,foreign_arrays,scatter,updates}.py -m "not gpu and not slow" ||
            fail compute-sanitizer
    else
        printf '\n== compute-sanitizer is not on the PATH, so memory accesses were not checked\n'
    fi
fi

printf '\nThe figures are in %s\n' "$figures"
if ((${#failed[@]})); then
    printf 'FAILED: %s\n' "${failed[@]}"
    exit 1
fi
