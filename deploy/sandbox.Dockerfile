# The default sandbox: `docker build -f deploy/sandbox.Dockerfile deploy`
# It holds nothing of ours. Any image with git and a shell can take its place.
# BASE is a Debian image with Python. NODE_IMAGE has Node.js in /usr/local.
ARG BASE=docker.io/library/python:3.15-slim-trixie
ARG NODE_IMAGE=docker.io/library/node:26-trixie-slim

FROM ${NODE_IMAGE} AS node

FROM ${BASE}
ARG PACKAGES="build-essential ca-certificates curl git jq libatomic1 procps ripgrep unzip xz-utils"
RUN dpkg -s $PACKAGES >/dev/null 2>&1 \
    || { apt-get update && apt-get install -y --no-install-recommends $PACKAGES && rm -rf /var/lib/apt/lists/*; }
COPY --from=node /usr/local /usr/local
# The official Python image has no bytecode for the standard library, and a read-only root cannot cache any.
RUN node --version && python3 -m compileall -q -x '/(site-packages|test)/' "$(python3 -c 'import os; print(os.path.dirname(os.__file__))')"
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /workspace/home agent
USER 10001:10001
