#!/usr/bin/env bash
# Runs the Kubernetes tests on the cluster in KUBECONFIG, or else on a testbed that it starts and stops.
#   run.sh [PYTEST ARGUMENTS]          with none: all files, shared between two of the testbed's clusters
#   run.sh --long                      the same, with the tests that are marked `long`
#   run.sh --keep [PYTEST ARGUMENTS]   leave the testbed up, to look around in and for a quicker next run
#   run.sh --prepare                   only fetch the testbed's programs and build the images
# With LAYERLINE_E2E_RELEASE=COMMIT, the testbed also gets that commit's images, tagged with it.
set -euo pipefail
cd "$(dirname "$0")/../.."
PYTHON=${PYTHON:-.venv/bin/python}
TOOLS=tests/e2e/testbed
CACHE=${LAYERLINE_TEST_CACHE:-$HOME/.cache/layerline}
export TESTBED=${TESTBED:-$CACHE/testbed}
RELEASE=${LAYERLINE_E2E_RELEASE:-}
mode=
if [[ ${1:-} =~ ^--(long|keep|prepare)$ ]]; then mode=$1; shift; fi
arguments=("$@")
# The tests of a file go on from each other's state, so the long ones run among the others.
if [[ $mode == --long ]]; then selected='long or not long'; else selected='not long'; fi

skip() {
  echo "SKIPPED the Kubernetes tests: $1. See CONTRIBUTING.md." >&2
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
  "$PYTHON" -m pytest -m "$selected" "${arguments[@]:-tests/e2e}"
}

# Waits for each of the processes, and fails if one did.
await_all() {
  local pid status=0
  for pid; do wait "$pid" || status=1; done
  return $status
}

build() {  # NAME:TAG FOLDER DOCKERFILE [OPTIONS FOR BUILDAH]
  local log=$TESTBED/build-${1%:*}.log
  CCACHE_DIR=$CACHE/ccache $TOOLS/image.sh build "layerline-$1" "$2" -f "$2/$3" "${@:4}" >"$log" 2>&1 ||
    { tail -n 40 "$log" >&2; exit 1; }
}

sources_digest() {
  # shellcheck disable=SC2046
  find $(sed -n 's/^!//p' .dockerignore) -name __pycache__ -prune -o -type f ! -name '*.so' -print0 |
    sort -z | xargs -0 sha256sum | sha256sum
}

build_images() {  # TAG FOLDER
  local digest operator note=$TESTBED/images/$1-built-from
  digest=$(cd "$2" && sources_digest)
  [[ ! -f $note || $(<"$note") != "$digest" ]] || return 0
  echo "Building the images (logs: $TESTBED/build-*.log)"
  rm -f "$note"
  build "common:$1" "$2" operator/Dockerfile --target common   # first, or each image would make its own
  { build "operator:$1" "$2" operator/Dockerfile; $TOOLS/image.sh save "layerline-operator:$1"; } &
  operator=$!
  { build "shard:$1" "$2" shard_image/Dockerfile; $TOOLS/image.sh save "layerline-shard:$1"; } &
  await_all $operator $!
  echo "$digest" >"$note"
}

check_testbed() {
  [[ $(uname) == Linux && $EUID == 0 && -d /sys/fs/cgroup/memory ]] ||
    skip "KUBECONFIG is not set, and the testbed needs root on Linux with cgroup v1"
  WHY="KUBECONFIG is not set" need containerd runc iptables conntrack ip openssl catatonit buildah mmdebstrap
  [[ -x $TESTBED/env/bin/kubelet ]] || WHY="the testbed's programs are missing" need micromamba
}

prepare_testbed() {
  build_images e2e .
  if [[ -n $RELEASE ]]; then
    mkdir -p "$TESTBED/releases/$RELEASE"
    git archive "$RELEASE" | tar -x -C "$TESTBED/releases/$RELEASE"
    build_images "$RELEASE" "$TESTBED/releases/$RELEASE"
  fi
  [[ -x $TESTBED/env/bin/kubelet ]] ||
    micromamba create -q -y -p "$TESTBED/env" -c conda-forge kubernetes-server=1.34 kubernetes-node=1.34 \
      kubernetes-client=1.34 kubernetes-helm etcd coredns
}

# Always new ones, so that no run sees what another left.
start_clusters() {
  local cluster starting=()
  for cluster in 1 2; do TESTBED_CLUSTER=$cluster $TOOLS/down.sh cluster; done
  $TOOLS/image.sh seed layerline-{operator,shard}:e2e ${RELEASE:+layerline-operator:$RELEASE layerline-shard:$RELEASE}
  for cluster; do
    TESTBED_CLUSTER=$cluster $TOOLS/up.sh 3 >/dev/null &
    starting+=($!)
  done
  await_all "${starting[@]}"
}

python_in() { echo "$TESTBED/state/$1/bin/in-cluster $PYTHON"; }
pytest_in_first() { "$TESTBED/state/1/bin/in-cluster" "$PYTHON" -m pytest "$@"; }

all_files() {
  local status=0
  [[ $mode == --long ]] || export LAYERLINE_E2E_LIGHT_LOAD=1
  "$PYTHON" -m pytest tests/e2e -m "($selected) and not alone" --durations=25 --dist loadfile --no-loadscope-reorder \
    --tx "popen//python=$(python_in 1)" --tx "popen//python=$(python_in 2)" || status=$?
  if [[ $mode == --long ]]; then
    TESTBED_CLUSTER=2 $TOOLS/down.sh cluster
    pytest_in_first tests/e2e -m alone || status=$?
  fi
  return $status
}

testbed() {
  local models
  fetch_models &
  models=$!
  prepare_testbed
  [[ $mode == --keep ]] || trap '$TOOLS/down.sh' EXIT
  if ((${#arguments[@]})); then start_clusters 1; else start_clusters 1 2; fi
  wait $models
  echo "== the testbed is up: $SECONDS s"
  export LAYERLINE_E2E_TESTBED=1 HF_HUB_OFFLINE=1
  if ((${#arguments[@]})); then pytest_in_first -m "$selected" "${arguments[@]}"; else all_files; fi
}

if [[ -n ${KUBECONFIG:-} ]]; then
  [[ $mode == --prepare ]] || given_cluster
  exit
fi
check_testbed
mkdir -p "$TESTBED" "$CACHE/ccache"
# One run at a time. The lock is closed for the rest, since a kept testbed would hold it for ever.
exec 9>"$TESTBED/lock"
flock --nonblock 9 || { echo "Waiting for another run to end" >&2; flock 9; SECONDS=0; }
if [[ $mode == --prepare ]]; then prepare_testbed; else testbed; fi 9>&-
