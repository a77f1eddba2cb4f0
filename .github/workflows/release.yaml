name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  names:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.names.outputs.version }}
      registry: ${{ steps.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - id: names
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -Fqx "version = \"$version\"" pyproject.toml ||
            { echo "::error::pyproject.toml does not have the version $version"; exit 1; }
          echo "version=$version" >>"$GITHUB_OUTPUT"
          echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_OUTPUT"

  test:
    needs: names
    uses: ./.github/workflows/test.yaml

  # Each on a machine of its own architecture, since the kernels would take hours under emulation.
  images:
    needs: [names, test]
    strategy:
      matrix:
        architecture: [amd64, arm64]
        image:
          - {name: operator, folder: operator, torch: cpu, suffix: ""}
          - {name: shard, folder: shard_image, torch: cpu, suffix: ""}
          - {name: shard, folder: shard_image, torch: cuda, suffix: -cuda}
          - {name: shard, folder: shard_image, torch: rocm, suffix: -rocm}
        exclude:  # Torch has no ROCm build for Arm.
          - {architecture: arm64, image: {torch: rocm}}
    runs-on: ${{ matrix.architecture == 'arm64' && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    timeout-minutes: 60
    permissions: {contents: read, packages: write}
    env:
      IMAGE: ${{ needs.names.outputs.registry }}/layerline-${{ matrix.image.name }}:${{ needs.names.outputs.version }}${{ matrix.image.suffix }}-${{ matrix.architecture }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Make room for the GPUs' libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - run: |
          docker build -f ${{ matrix.image.folder }}/Dockerfile --build-arg TORCH_BUILD=${{ matrix.image.torch }} \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" -t "$IMAGE" .
          docker run --rm "$IMAGE" ${{ matrix.image.name }} --help
          docker push "$IMAGE"

  wheels:
    needs: test
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: pipx run 'cibuildwheel>=3,<4' --output-dir dist
        env:
          CIBW_BUILD: cp311-manylinux* cp312-manylinux* cp313-manylinux*
          CIBW_BEFORE_TEST: sh {project}/scripts/install_torch.sh python cpu
          CIBW_TEST_EXTRAS: shard
          CIBW_TEST_COMMAND: layerline --help && python -c "import layerline_shard.backends._native"
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: dist/*.whl

  publish:
    needs: [names, images, wheels]
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    env:
      VERSION: ${{ needs.names.outputs.version }}
      REGISTRY: ${{ needs.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/download-artifact@v4
        with: {pattern: wheels-*, merge-multiple: true, path: dist}
      - uses: azure/setup-helm@v4
      - uses: docker/login-action@v3 # Helm reads its file too
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - run: pipx run build --sdist
      - name: Join the architectures under one tag
        run: |
          for image in "$REGISTRY"/layerline-{operator:"$VERSION",shard:"$VERSION",shard:"$VERSION"-cuda}; do
            docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          done
          rocm=$REGISTRY/layerline-shard:$VERSION-rocm
          docker buildx imagetools create --tag "$rocm" "$rocm-amd64"
      - name: Name the images in the chart and the manifest
        run: |
          sed -i -e "s|^  operator: \"\"|  operator: $REGISTRY/layerline-operator:$VERSION|" \
            -e "s|^  shard: \"\"|  shard: $REGISTRY/layerline-shard:$VERSION|" \
            -e "s|^  rocmShard: \"\"|  rocmShard: $REGISTRY/layerline-shard:$VERSION-rocm|" \
            -e "s|^  gpuShard: \"\"|  gpuShard: $REGISTRY/layerline-shard:$VERSION-cuda|" charts/layerline/values.yaml
          helm template charts/layerline >/dev/null
          helm package charts/layerline --destination dist
          sed -e '/^#/d' -e "s|YOUR_REGISTRY|$REGISTRY|" deploy/layerline.yaml >dist/layerline.yaml
      - run: helm push "dist/layerline-$VERSION.tgz" "oci://$REGISTRY/charts"
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
