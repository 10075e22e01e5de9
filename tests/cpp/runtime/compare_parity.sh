#!/usr/bin/env bash
# Compares what parity.cpp prints on seamops::compat ($1) and on libtorch ($2).
set -euo pipefail

ours="$("$1")"
theirs="$("$2")"
diff <(echo "$theirs") <(echo "$ours")
echo "$(wc -l <<<"$ours") lines agree, ending: $(tail -1 <<<"$ours")"

symbols="$(nm --defined-only "$1" | grep -E ' _ZN?K?(3c10|2at)')"
if grep -v seamops_compat <<<"$symbols"; then
  echo "These symbols are outside the inline namespace, so could collide with libtorch's"
  exit 1
fi
