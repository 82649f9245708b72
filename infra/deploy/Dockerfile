# From the repository's root: docker build --file infra/deploy/Dockerfile --tag rollbook .
FROM python:3.11-slim
# KubeRay's probes call wget. The sandbox needs bubblewrap, and the permissions that docs/sandbox.md lists.
RUN apt-get update && apt-get install --yes --no-install-recommends bubblewrap wget && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[kafka,ray,s3]' 'ray[default]' \
    && useradd --create-home rollbook && install --directory --owner rollbook /runs
USER rollbook
WORKDIR /source
