name: test

on:
  pull_request:
  push:
    branches: [main]
  workflow_call:

permissions:
  contents: read

jobs:
  local:
    runs-on: ubuntu-24.04
    container:
      image: debian:12 # for the packages that .ci/run tests with
      options: --init --shm-size=1g
    timeout-minutes: 60
    steps:
      - name: Install Debian's packages
        run: |
          apt-get update -qq
          apt-get install -qq --no-install-recommends ca-certificates curl git bzip2 g++ make cmake \
            python3-dev python3-venv procps iproute2 openssl docker-registry prometheus chromium
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: mamba-org/setup-micromamba@v2
        with: {micromamba-binary-path: /usr/local/bin/micromamba, init-shell: none}
      - run: make lint
      - run: make local-tests

  installs:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false, fetch-depth: 0} # pip clones it
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: sudo apt-get update -qq && sudo apt-get install -qq ccache
      - run: make installs

  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Make room for the images on each node
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - uses: azure/setup-helm@v4
      - uses: helm/kind-action@v1
        with: {version: v0.30.0, kubectl_version: v1.34.0, install_only: true}
      - name: Start the cluster
        run: |
          echo '{kind: Cluster, apiVersion: kind.x-k8s.io/v1alpha4, nodes: [{role: control-plane}, {role: worker}, {role: worker}]}' |
            kind create cluster --config - --kubeconfig "$RUNNER_TEMP/kind.conf" --wait 5m
      - run: KUBECONFIG="$RUNNER_TEMP/kind.conf" make e2e ARGS=--long
      - if: failure()
        run: kind export logs build/kind-logs
      - if: failure()
        uses: actions/upload-artifact@v4
        with: {name: kind-logs, path: build/kind-logs}
