ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# pip's options for finding torch. The default build on PyPI is for CUDA, and takes several GB.
ARG TORCH_SOURCE="--index-url https://download.pytorch.org/whl/cpu"
ENV PATH=/opt/flowvel/bin:$PATH PIP_CONSTRAINT=/source/constraints.txt PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY .ci/constraints.txt ./
# hadolint ignore=DL3013,SC2086
RUN python -m venv /opt/flowvel \
    && pip install --no-deps ${TORCH_SOURCE} torch \
    && rm -r /opt/flowvel/lib/python3.*/site-packages/torch/include /opt/flowvel/lib/python3.*/site-packages/torch/test
COPY pyproject.toml README.md LICENSE ./
COPY flowvel flowvel
RUN pip install .
# Compiled for no processor in particular, so that the one result loads on them all.
ENV NUMBA_CPU_NAME=generic
RUN python -I -c "from flowvel.inverse.inversion import warm_up; warm_up()" \
    && chmod -R a+rX /opt/flowvel

FROM ${BASE}
LABEL org.opencontainers.image.title="flowvel" \
      org.opencontainers.image.description="Cerebrospinal fluid velocity in cm/s from the inflow signal of fMRI" \
      org.opencontainers.image.licenses="Apache-2.0"
# The base ships its standard library without bytecode, which a read-only image could never keep.
RUN python -c "import compileall, sysconfig; compileall.compile_dir(sysconfig.get_path('stdlib'), quiet=2)"
COPY --from=build /opt/flowvel /opt/flowvel
# Apptainer passes the caller's environment in, so the empty PYTHONPATH keeps the host's packages out.
ENV PATH=/opt/flowvel/bin:$PATH \
    PYTHONPATH="" \
    NUMBA_CPU_NAME=generic \
    NUMBA_CACHE_LOCATOR_CLASSES=flowvel.physics.readonly_cache.ReadOnlyLocator
# matplotlib needs one folder to write to, even under --read-only.
VOLUME /tmp
ENTRYPOINT ["flowvel"]
