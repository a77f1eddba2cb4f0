# The shard. Build from the repository's root, with --build-arg TORCH_BUILD=cuda or rocm for GPU nodes:
#   docker build -f shard_image/Dockerfile -t REGISTRY/layerline-shard:TAG .
ARG BASE_IMAGE=python:3.12-slim

# The first two stages are the same in both Dockerfiles, so the images share those layers.
FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/layerline/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
RUN python -m venv /opt/layerline && useradd --uid 65532 --no-log-init --home-dir /tmp layerline

FROM base AS common
COPY locks/common.txt /tmp/
RUN pip install --quiet --no-deps -r /tmp/common.txt

FROM base AS wheel
# The official Python images have their headers; Debian's own Python has them in a package.
RUN apt-get update -qq && apt-get install -qq --no-install-recommends g++ cmake make ccache \
    $(ls /usr/local/include/python3*/Python.h >/dev/null 2>&1 || echo python3-dev) >/dev/null
COPY locks/build.txt /tmp/
RUN pip install --quiet --no-deps -r /tmp/build.txt
# The kernels are compiled before the Python is copied, so that an edit of the Python does not repeat it.
# The folders lie as they do for `make`, whose objects are reused if its ccache is mounted on /ccache.
COPY shard_image/native /src/shard_image/native
RUN export CXX=g++ CCACHE_DIR=/ccache CCACHE_BASEDIR=/src CCACHE_SLOPPINESS=locale \
    && cmake -S /src/shard_image/native -B /src/build/native -DCMAKE_BUILD_TYPE=Release \
      -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DPython_EXECUTABLE="$(command -v python)" \
      -Dnanobind_DIR="$(python -m nanobind --cmake_dir)" \
    && cmake --build /src/build/native --parallel "$(nproc)"
COPY . /src
RUN cmake --install /src/build/native --strip --prefix /src/shard_image && touch /src/README.md \
    && pip wheel --quiet --no-deps --no-build-isolation -w /dist \
      --config-settings wheel.cmake=false --config-settings wheel.platlib=true /src

FROM common
COPY locks/shard.txt /tmp/
RUN pip install --quiet --no-deps -r /tmp/shard.txt
ARG TORCH_BUILD=cpu
ARG TORCH_CPU_INDEX
ARG TORCH_CUDA_INDEX
ARG TORCH_ROCM_INDEX
COPY locks/cuda.txt scripts/install_torch.sh /tmp/
# The torch of another CUDA names libraries of its own.
RUN if [ "$TORCH_BUILD" = cuda ] && [ -z "$TORCH_CUDA_INDEX" ]; then pip install --quiet --no-deps -r /tmp/cuda.txt; fi \
    && sh /tmp/install_torch.sh python "$TORCH_BUILD" && rm -rf /opt/layerline/lib/python3*/site-packages/torch/test
# Triton compiles a launcher in C for each kernel, when a shard loads its layers.
RUN if [ "$TORCH_BUILD" != cpu ]; then apt-get update -qq && apt-get install -qq --no-install-recommends gcc libc6-dev \
      $(ls /usr/local/include/python3*/Python.h >/dev/null 2>&1 || echo python3-dev) >/dev/null; fi
COPY --from=wheel /dist /tmp/dist
# With no index, this fails if the locks lack a dependency; `make lock` mends that.
RUN pip install --quiet --no-index "$(echo /tmp/dist/*.whl)[shard]"
# Where GKE mounts the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 65532
ENTRYPOINT ["layerline"]
