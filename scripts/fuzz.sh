#!/usr/bin/env bash
# Fuzzes the C API's descriptors and index values for FUZZ_SECONDS, under AddressSanitizer and UBSan.
# An input that fails is saved in the build folder; give its path to run it again.
set -euo pipefail
cd "$(dirname "$0")/.."
build="${BUILD:-build/fuzz}"

clang="$(command -v clang++-19 || command -v clang++)" || {
  echo "Skipped fuzzing: it needs clang with libFuzzer"
  exit 0
}

# A build with no GPU back end can be given tensors that claim to be on a GPU.
cmake -S . -B "$build" -G Ninja -DSEAMOPS_GPU=NONE -DSEAMOPS_BUILD_TESTS=ON -DBUILD_SHARED_LIBS=OFF \
  -DCMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON -DCMAKE_CXX_COMPILER="$clang" -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all" \
  >/dev/null
cmake --build "$build" --target seamops_fuzz
fuzzer="$build/tests/encoded_calls/seamops_fuzz"
[ $# = 0 ] || exec "$fuzzer" "$@"

python tests/encoded_calls/seed_corpus.py "$build/corpus"
"$fuzzer" "$build/corpus" -seed=1 -max_total_time="${FUZZ_SECONDS:-300}" -max_len=4096 -timeout=20 \
  -verbosity=0 -print_funcs=0 -print_final_stats=1 -artifact_prefix="$build/"
