#!/bin/bash
# Runs the kernels' tests on a build with AddressSanitizer and UBSan. Needs GCC, CMake and nanobind.
# Usage: scripts/sanitize.sh PYTHON [PYTEST ARGUMENTS]
set -euo pipefail
python=$(command -v "$1")
shift
cd "$(dirname "$0")/.."
build=${LAYERLINE_SANITIZE_BUILD:-$PWD/build/sanitize}
compiler=${CXX:-g++}

cmake -S shard_image/native -B "$build" -DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_CXX_COMPILER="$compiler" \
  -DCMAKE_CXX_FLAGS="-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" \
  -DPython_EXECUTABLE="$python" -Dnanobind_DIR="$("$python" -m nanobind --cmake_dir)"
cmake --build "$build" --parallel "$(nproc)"

# The sanitizer must be loaded first, and C++'s library with it, or it cannot follow exceptions.
export LD_PRELOAD="$("$compiler" -print-file-name=libasan.so) $("$compiler" -print-file-name=libstdc++.so)"
export ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1
# A report ends the process, so pytest may not hold back standard error.
exec "$python" - "$build"/_native*.so --capture=sys tests/unit/shard/backends/test_kernels*.py \
  tests/unit/shard/backends/cpu "$@" <<'PYTHON'
import importlib.util, sys, pytest

spec = importlib.util.spec_from_file_location("layerline_shard.backends._native", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
sys.exit(pytest.main(sys.argv[2:]))
PYTHON
