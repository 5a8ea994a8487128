# Linted, but never built or run. docs/fleet.md has the commands.
FROM python:3.11-slim-bookworm

# Triton compiles its launchers with gcc. curl is for the probes, and tini reaps the processes of a killed replica.
# Debian drops old versions from its mirrors, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl gcc libc6-dev tini \
    && rm -rf /var/lib/apt/lists/*

# torch's wheels bring CUDA's libraries, and the container runtime brings the driver.
WORKDIR /src
COPY requirements requirements
RUN pip install --no-cache-dir --constraint requirements/lock.txt \
    --requirement requirements/base.txt --requirement requirements/fleet.txt \
    --requirement requirements/disaggregation.txt
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir --no-deps . \
    && useradd --uid 1000 --home-dir /cache --create-home everyflop

# Models and compiled kernels are kept under the home folder.
USER 1000
WORKDIR /cache
ENV HOME=/cache NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
ENTRYPOINT ["tini", "--", "everyflop", "serve", "--host", "0.0.0.0"]
