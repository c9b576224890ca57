# See "Containers" in docs/operations.md.
ARG PYTHON_VERSION=3.11
# Empty for PyPI's torch, whose CUDA 13 needs driver 580 and a GPU of Turing or later; or one of
# PyTorch's own builds, such as cpu or cu126.
ARG TORCH=""

FROM python:${PYTHON_VERSION}-slim-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
RUN python -m venv /opt/vergence
ENV PATH=/opt/vergence/bin:$PATH PIP_NO_CACHE_DIR=1

# Before the source, so that an edit does not download it again.
ARG TORCH
RUN pip install ${TORCH:+--index-url "https://download.pytorch.org/whl/$TORCH"} torch

ARG EXTRAS=video
COPY . /source
RUN pip install "/source${EXTRAS:+[$EXTRAS]}"
# pip carries on without the CPU kernels if they fail to compile.
RUN ls /opt/vergence/lib/python*/site-packages/vergence/kernels/cpu/_library*.so


FROM python:${PYTHON_VERSION}-slim-bookworm
# On a GPU, Triton compiles its launchers at run time, against this image's Python headers.
ARG TORCH
RUN if [ "$TORCH" != cpu ]; then \
        apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
        && rm -rf /var/lib/apt/lists/*; \
    fi
RUN useradd --uid 10001 --user-group --create-home vergence \
    && install --directory --owner vergence --group vergence /cache /data
COPY --from=build /opt/vergence /opt/vergence

ENV PATH=/opt/vergence/bin:$PATH \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    VERGENCE_WEIGHT_CACHE=/cache/weights \
    XDG_DATA_HOME=/data
USER 10001:10001
WORKDIR /data
VOLUME ["/cache", "/data"]
EXPOSE 8000

# The first start downloads the model, and replacing a crashed worker loads it again.
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m --retries=20 \
    CMD ["python", "-c", "from http.client import HTTPConnection as C; c = C('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]

# With no shell in between, SIGTERM reaches the server, which drains.
ENTRYPOINT ["vergence", "serve", "--host", "0.0.0.0"]
