#!/usr/bin/env bash
# Runs the C++ tests, and the CPU kernel tests on each instruction set, under AddressSanitizer and
# UBSan. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
build="$(realpath -m "${BUILD:-build/sanitized}")"

sanitizers="-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
cmake -S . -B "$build" -G Ninja -DSEAMOPS_GPU=NONE -DSEAMOPS_BUILD_TESTS=ON -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_CXX_COMPILER=g++ -DCMAKE_C_COMPILER=gcc \
  -DCMAKE_CXX_FLAGS="-O1 -g1 $sanitizers" -DCMAKE_C_FLAGS="$sanitizers" >/dev/null
cmake --build "$build"
ctest --test-dir "$build" --output-on-failure

# Preloaded, this library stands in for the installed one. Python and PyTorch leak by design, and
# AddressSanitizer has to find C++'s exceptions when it starts.
libraries="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so) $build/libseamops.so"
sanitized_python() { LD_PRELOAD="$libraries" ASAN_OPTIONS=detect_leaks=0 python "$@"; }

instruction_sets="$(sanitized_python -c "
import seamops
loaded = {line.split()[-1] for line in open('/proc/self/maps') if 'libseamops.so' in line}
assert loaded == {'$build/libseamops.so'}, loaded
print(*seamops.info()['cpu']['available'])")"
export SEAMOPS_TEST_EXAMPLES="${SEAMOPS_TEST_EXAMPLES:-50}"
for isa in $instruction_sets; do
  SEAMOPS_CPU_ISA="$isa" sanitized_python -m pytest -q --capture=sys \
    -m "kernel and not gpu and not large" "$@"
done
