#!/usr/bin/env bash
# Builds for 64-bit Arm, and runs the C++ tests and the kit's cases on that build under qemu.
set -euo pipefail
cd "$(dirname "$0")/.."
build="${BUILD:-build/arm}"

if ! command -v aarch64-linux-gnu-g++ >/dev/null || ! command -v qemu-aarch64 >/dev/null; then
  echo "Skipped the Arm build: it needs Debian's g++-aarch64-linux-gnu and qemu-user, or their like"
  exit 0
fi
emulator="qemu-aarch64 -L /usr/aarch64-linux-gnu"

# GoogleTest is built for Arm too: from Debian's copy of its source, or else from a download.
googletest="$([ ! -d /usr/src/googletest ] || echo /usr/src/googletest)"
cmake -S . -B "$build" -G Ninja -DSEAMOPS_GPU=NONE -DSEAMOPS_BUILD_TESTS=ON -DSEAMOPS_WERROR=ON \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_CROSSCOMPILING_EMULATOR="${emulator// /;}" -DSEAMOPS_HAS_THREAD_SANITIZER=OFF \
  -DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON -DFETCHCONTENT_SOURCE_DIR_GOOGLETEST="$googletest" >/dev/null
cmake --build "$build" --target all seamops_replay
ctest --test-dir "$build" --output-on-failure

export REPLAY_COMMAND="$emulator $build/tests/encoded_calls/seamops_replay"
PYTHONPATH="$PWD/tests/encoded_calls${PYTHONPATH:+:$PYTHONPATH}" python -m seamops check \
  --device cpu --repeats 2 --plugin tests/encoded_calls/replay_plugin.py --failures "$build/failures"
