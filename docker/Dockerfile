# From the repository's root: docker build --file docker/Dockerfile --tag lowtail .
FROM python:3.11-slim-bookworm AS build

# An index of CPU builds of torch spares the image several GB of CUDA libraries.
ARG PIP_EXTRA_INDEX_URL

WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY pipeline pipeline
RUN python -m venv /opt/lowtail \
    && /opt/lowtail/bin/pip install --no-cache-dir --constraint constraints.txt ".[server]"

FROM python:3.11-slim-bookworm

COPY --from=build /opt/lowtail /opt/lowtail
RUN useradd --uid 10001 --create-home lowtail \
    && install --directory --owner lowtail /home/lowtail/runs
ENV PATH=/opt/lowtail/bin:$PATH \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    ORT_DISABLE_TELEMETRY=1

USER 10001
WORKDIR /home/lowtail
ENTRYPOINT ["lowtail"]
CMD ["--help"]
