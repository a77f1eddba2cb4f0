# The shard. Build from the repository's root, with --build-arg TORCH_BUILD=cuda for GPU nodes:
#   docker build -f shard_image/Dockerfile -t REGISTRY/layerline-shard:TAG .
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/layerline/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
RUN python -m venv /opt/layerline && useradd --uid 65532 --no-log-init --home-dir /tmp layerline

# A stage of its own, so that only a change of dependencies installs them again.
FROM base AS requirements
COPY pyproject.toml scripts/list_requirements.py ./
RUN python list_requirements.py --build >/build.txt && python list_requirements.py shard >/run.txt

FROM base AS wheel
# The official Python images have their headers; Debian's own Python has them in a package.
RUN apt-get update -qq && apt-get install -qq --no-install-recommends g++ cmake make \
    $(ls /usr/local/include/python3*/Python.h >/dev/null 2>&1 || echo python3-dev) >/dev/null
COPY --from=requirements /build.txt /
RUN pip install --quiet -r /build.txt
# The kernels are compiled before the Python is copied, so that an edit of the Python does not repeat it.
COPY shard_image/native /native
RUN cmake -S /native -B /build -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$(command -v python)" \
      -Dnanobind_DIR="$(python -m nanobind --cmake_dir)" && cmake --build /build --parallel "$(nproc)"
COPY . /src
RUN cmake --install /build --strip --prefix /src/shard_image && touch /src/README.md \
    && pip wheel --quiet --no-deps --no-build-isolation -w /dist \
      --config-settings wheel.cmake=false --config-settings wheel.platlib=true /src

FROM base
ARG TORCH_BUILD=cpu
ARG TORCH_CPU_INDEX
COPY scripts/install_torch.sh /tmp/
RUN sh /tmp/install_torch.sh python "$TORCH_BUILD" && rm -rf /opt/layerline/lib/python3*/site-packages/torch/test
COPY --from=requirements /run.txt /tmp/
RUN pip install --quiet -r /tmp/run.txt
COPY --from=wheel /dist /tmp/dist
RUN pip install --quiet --no-deps /tmp/dist/*.whl
USER 65532
ENTRYPOINT ["layerline"]
