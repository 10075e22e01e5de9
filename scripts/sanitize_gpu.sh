#!/usr/bin/env bash
# Runs the GPU kernel tests under compute-sanitizer. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! command -v compute-sanitizer >/dev/null || ! nvidia-smi >/dev/null 2>&1; then
  echo "Skipped compute-sanitizer: it needs the CUDA toolkit and an NVIDIA GPU"
  exit 0
fi

# With PyTorch's cache, an access just past a tensor would land in memory that is allocated.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
export SEAMOPS_TEST_EXAMPLES="${SEAMOPS_TEST_EXAMPLES:-25}"
# With host backtraces, the sanitizer keeps the tensors of each Python frame that it records, until
# the card is full. To see which line of Python made a bad access, run that one test with them on.
for tool in ${TOOLS:-memcheck racecheck}; do
  compute-sanitizer --tool "$tool" --kernel-name kns=seamops --error-exitcode 1 \
    --report-api-errors no --show-backtrace device \
    python -m pytest -q -m "kernel and gpu and not large" "$@"
done
