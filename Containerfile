# An image that serves a model with vLLM on cpu-ops. docs/containers.md shows how to build and run it.
ARG BASE=debian:bookworm-slim
# With `compiler` it can compile any model as it starts. With `python` it needs a graph that was compiled before.
ARG RUNTIME=compiler

FROM ${BASE} AS python
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates libgomp1 libnuma1 python3 \
 && rm -rf /var/lib/apt/lists/*

FROM python AS compiler
RUN apt-get update \
 && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv \
 && rm -rf /var/lib/apt/lists/*

# torch and vLLM. An edit of cpu-ops leaves this stage, and its 2 GB, as it is.
FROM compiler AS dependencies
COPY scripts/install-serving /tmp/
RUN PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 /tmp/install-serving /opt/cpu-ops --only-dependencies

FROM dependencies AS wheel
RUN /opt/cpu-ops/bin/pip install --no-cache-dir cmake ninja scikit-build-core
COPY CMakeLists.txt LICENSE README.md pyproject.toml /source/
COPY csrc /source/csrc
COPY cpu_ops /source/cpu_ops
COPY inductor_lowerings /source/inductor_lowerings
ARG CPU_OPS_COMMIT=unknown
RUN PATH=/opt/cpu-ops/bin:$PATH pip wheel --no-deps --no-build-isolation --wheel-dir /wheel /source

FROM ${RUNTIME}
COPY --from=dependencies /opt/cpu-ops /opt/cpu-ops
COPY --from=wheel /wheel /tmp/wheel
RUN /opt/cpu-ops/bin/pip install --no-cache-dir /tmp/wheel/*.whl && rm -r /tmp/wheel

# Models and compiled graphs are kept in ~/.cache. A volume mounted there takes this folder's owner.
RUN useradd --create-home serve && install --directory --owner serve --group serve /home/serve/.cache
USER serve
WORKDIR /home/serve

ENV PATH=/opt/cpu-ops/bin:/usr/bin:/bin VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
EXPOSE 8000
# A first start downloads and compiles.
HEALTHCHECK --start-period=20m \
  CMD ["python", "-I", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health', timeout=20)"]
ENTRYPOINT ["vllm", "serve"]
CMD ["HuggingFaceTB/SmolLM2-135M-Instruct"]
