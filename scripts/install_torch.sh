#!/bin/sh
# Installs torch for PYTHON, without CUDA's gigabytes where they would be of no use.
#   install_torch.sh PYTHON [cpu|cuda|rocm|auto] [OPTION FOR PIP]    auto: the build for this machine's GPU
set -eu
python=${1:?give the Python to install for}
build=${2:-auto}
option=${3:-}
version=2.13.0
indexes=https://download.pytorch.org/whl
cpu_index=${TORCH_CPU_INDEX:-$indexes/cpu}
rocm_index=${TORCH_ROCM_INDEX:-$indexes/rocm7.2}

case $build in
  auto) if nvidia-smi -L >/dev/null 2>&1; then build=cuda; elif rocminfo >/dev/null 2>&1; then build=rocm; else build=cpu; fi ;;
  cpu | cuda | rocm) ;;
  *) echo "the build must be cpu, cuda, rocm or auto, not $build" >&2; exit 2 ;;
esac

install() { "$python" -m pip install --quiet ${option:+"$option"} "$@"; }

# It holds ROCm's libraries, and brings a Triton of its own.
if [ "$build" = rocm ]; then
  install --index-url "$rocm_index" "torch==$version"
  exit
fi

# PyPI's torch for macOS is a CPU build already.
if [ "$build" = cpu ] && [ "$(uname)" = Linux ]; then
  echo "Installing the CPU build of torch $version" >&2
  install "torch==$version+cpu" 2>/dev/null && exit
  install --retries 1 --index-url "$cpu_index" "torch==$version+cpu" && exit
  echo "No CPU build of torch could be had, so installing the default one, which is much larger" >&2
fi
install ${TORCH_CUDA_INDEX:+--index-url "$TORCH_CUDA_INDEX"} "torch==$version"
