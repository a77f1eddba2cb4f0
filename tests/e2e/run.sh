#!/usr/bin/env bash
# Runs the Kubernetes tests on the cluster in KUBECONFIG, or else on a testbed that it starts and stops.
#   run.sh [PYTEST ARGUMENTS]
#   run.sh --prepare             only fetch the testbed's programs and build the images
set -euo pipefail
cd "$(dirname "$0")/../.."
PYTHON=${PYTHON:-.venv/bin/python}
TOOLS=tests/e2e/testbed
export TESTBED=${TESTBED:-${LAYERLINE_TEST_CACHE:-$HOME/.cache/layerline}/testbed}
arguments=("$@")
(($#)) || arguments=(tests/e2e)

skip() {
  echo "SKIPPED the Kubernetes tests: $1. See docs/testing.md." >&2
  [[ -z ${CI:-} ]] || { echo "Under CI that is a failure." >&2; exit 1; }
  exit 0
}

need() { for tool; do command -v "$tool" >/dev/null || skip "$WHY, and $tool is not installed"; done; }

# Now, because the testbed has no route out.
fetch_models() { PYTHONPATH=tests "$PYTHON" -m e2e.harness.models; }

given_cluster() {
  WHY="KUBECONFIG is set" need kubectl helm
  if [[ -z ${LAYERLINE_E2E_OPERATOR_IMAGE:-} || -z ${LAYERLINE_E2E_SHARD_IMAGE:-} ]]; then
    context=$(kubectl config current-context)
    [[ $context == kind-* ]] ||
      skip "$context is not a kind cluster, and LAYERLINE_E2E_OPERATOR_IMAGE or LAYERLINE_E2E_SHARD_IMAGE is unset"
    WHY="the images must be built" need docker kind
    export LAYERLINE_E2E_OPERATOR_IMAGE=layerline-operator:e2e LAYERLINE_E2E_SHARD_IMAGE=layerline-shard:e2e
    docker build -f operator/Dockerfile -t "$LAYERLINE_E2E_OPERATOR_IMAGE" .
    docker build -f shard_image/Dockerfile -t "$LAYERLINE_E2E_SHARD_IMAGE" .
    kind load docker-image --name "${context#kind-}" "$LAYERLINE_E2E_OPERATOR_IMAGE" "$LAYERLINE_E2E_SHARD_IMAGE"
  fi
  fetch_models
  "$PYTHON" -m pytest "${arguments[@]}"
}

build() {
  local log=$TESTBED/build.log
  echo "Building $1 (log: $log)"
  $TOOLS/image.sh build "$1" . -f "$2" >"$log" 2>&1 || { tail -n 40 "$log" >&2; exit 1; }
}

prepare_testbed() {
  [[ $(uname) == Linux && $EUID == 0 && -d /sys/fs/cgroup/memory ]] ||
    skip "KUBECONFIG is not set, and the testbed needs root on Linux with cgroup v1"
  WHY="KUBECONFIG is not set" need containerd runc iptables conntrack ip openssl catatonit buildah mmdebstrap
  if [[ ! -x $TESTBED/env/bin/kubelet ]]; then
    WHY="the testbed's programs are missing" need micromamba
    micromamba create -q -y -p "$TESTBED/env" -c conda-forge kubernetes-server=1.34 kubernetes-node=1.34 \
      kubernetes-client=1.34 kubernetes-helm etcd coredns
  fi
  [[ ! -e $TESTBED/state ]] || { echo "A testbed is running; stop it with $TOOLS/down.sh" >&2; exit 1; }
  build layerline-operator:e2e operator/Dockerfile
  build layerline-shard:e2e shard_image/Dockerfile
}

testbed() {
  prepare_testbed
  fetch_models
  trap '$TOOLS/down.sh' EXIT
  $TOOLS/up.sh 3
  . "$TESTBED/state/env"
  for node in node1 node2 node3; do
    for image in operator shard; do echo "layerline-$image:e2e $node"; done
  done | xargs -P 3 -L 1 $TOOLS/image.sh load
  LAYERLINE_E2E_TESTBED=1 HF_HUB_OFFLINE=1 in-cluster "$PYTHON" -m pytest "${arguments[@]}"
}

if [[ ${1:-} == --prepare ]]; then
  prepare_testbed
elif [[ -n ${KUBECONFIG:-} ]]; then
  given_cluster
else
  testbed
fi
