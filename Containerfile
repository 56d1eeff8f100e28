# An image that serves a model with vLLM on cpu-ops. docs/install.md shows how to build and run it.
FROM debian:bookworm-slim

# The compiler and Python's headers stay in the image, because Inductor compiles each model when the server starts.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates g++ python3-dev python3-venv \
 && rm -rf /var/lib/apt/lists/*

COPY . /usr/src/cpu-ops
RUN PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 /usr/src/cpu-ops/scripts/install-serving /opt/cpu-ops

# Models and compiled graphs are kept in ~/.cache. A volume mounted there takes this folder's owner.
RUN useradd --create-home serve && install --directory --owner serve --group serve /home/serve/.cache
USER serve
WORKDIR /home/serve

ENV PATH=/opt/cpu-ops/bin:$PATH VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
EXPOSE 8000
ENTRYPOINT ["vllm", "serve"]
CMD ["HuggingFaceTB/SmolLM2-135M-Instruct"]
