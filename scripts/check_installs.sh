#!/usr/bin/env bash
# Installs seamops as users do, into clean environments outside the checkout, and runs the demo in
# each. It takes what `make dist` built and what is committed. Arguments choose among the ways below.
set -euo pipefail
root="$(realpath "$(dirname "$0")/..")"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cp "$root"/examples/{demo.py,prologue.c} "$work"
cd "$work"
unset PYTHONPATH CUDACXX CUDA_PATH CUDA_HOME
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
python="$(python3 -c 'import sys; print(sys.executable)')"

with_nvcc="$PATH"
without_nvcc="$(tr : '\n' <<<"$PATH" | while read -r folder; do
  [ -x "$folder/nvcc" ] || printf '%s:' "$folder"
done)"

# Installs $2 with the path $1, and expects a build whose GPU back end is described as $3.
try() (
  PATH="$work/venv/bin:${1%:}"
  echo "-- $2, $(command -v nvcc || echo without nvcc)"
  pip uninstall --yes seamops 2>/dev/null
  pip install "$2"
  pip install "seamops[transformers]"
  seamops info | tee info
  grep -q "^GPU: $3" info
  python demo.py --tokens 8 >demo.log
  grep "They agree on all 8 tokens" demo.log
)

new_environment() {
  rm -rf venv
  "$python" -m venv venv
  venv/bin/pip install "$1"
}

# The wheel's own headers and CMake package serve a C program.
try_from_c() {
  printf '%s\n' "cmake_minimum_required(VERSION 3.20)" "project(user C)" \
    "find_package(seamops REQUIRED)" "add_executable(prologue prologue.c)" \
    "target_link_libraries(prologue seamops::seamops m)" >CMakeLists.txt
  rm -rf build
  cmake -B build -DCMAKE_PREFIX_PATH="$(venv/bin/python -c 'import seamops; print(*seamops.__path__)')" >/dev/null
  cmake --build build >/dev/null
  build/prologue
}

wheel="file://$(echo "$root"/dist/seamops-*.whl)"
sdist="file://$(echo "$root"/dist/seamops-*.tar.gz)"
[ $# -gt 0 ] || set -- oldest-torch wheel sdist git
for way in "$@"; do
  case "$way" in
    oldest-torch)
      new_environment torch==2.11.0
      try "$without_nvcc" "$wheel" CUDA
      ;;
    wheel)
      new_environment torch
      try "$with_nvcc" "$wheel" CUDA
      try "$without_nvcc" "$wheel" CUDA
      try_from_c
      ;;
    sdist | git)
      source="$([ "$way" = sdist ] && echo "$sdist" || echo "git+file://$root")"
      new_environment torch
      try "$with_nvcc" "$source" CUDA
      # Or pip would install the first build again.
      "$work/venv/bin/pip" cache remove 'seamops-*' 2>/dev/null || true
      try "$without_nvcc" "$source" "this build has no GPU back end"
      ;;
    *) echo "There is no way '$way': expected oldest-torch, wheel, sdist or git" >&2 && exit 2 ;;
  esac
done
echo "Every install works"
