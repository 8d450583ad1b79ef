#!/usr/bin/env bash
# Installs a packed kit with no network, runs its parts, and prints one table. docs/gpu.md describes it.
#
#   bash benchmarks/gpu/run.sh FOLDER OUT_DIR [PARTS] [--tiny] [--seconds N]
set -euo pipefail

started=$(date +%s)
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
scratch=$(mktemp -d -t gpu-kit-XXXXXX)
trap 'rm -rf "$scratch"' EXIT

# The tree comes first, so that a fix in it wins over the project's packed wheel.
export PYTHONPATH="$root:$scratch/site${PYTHONPATH:+:$PYTHONPATH}" PYTHONSAFEPATH=1 PYTHONUNBUFFERED=1
"${PYTHON:-python3}" -m benchmarks.gpu.main --started "$started" --scratch "$scratch" "$@" &
kit=$!
# The kit stops its cases and prints its table first.
trap 'kill "$kit" && wait "$kit"' INT TERM
wait "$kit"
