# From the repository's root:
#   docker build -f deploy/Dockerfile -t YOUR_IMAGE .
#   docker build -f deploy/Dockerfile -t YOUR_SUMS_IMAGE --target sums .

# The sample OpenEnv server. It has an image of its own because openenv cannot be installed beside vLLM.
FROM python:3.11-slim AS sums
WORKDIR /app
COPY rlray/samples/sums .
RUN pip install --no-cache-dir -r requirements.txt
ENV GRADIO_ANALYTICS_ENABLED=False
USER 1000
EXPOSE 8000
CMD ["uvicorn", "sums:app", "--host", "0.0.0.0", "--port", "8000", "--log-level", "warning"]

# Every Ray node, the head too. vLLM compiles some kernels at run time, hence nvcc, gcc and Python's headers.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS rlray
# Ray's cluster launcher needs rsync and ssh in the container. Without the RDMA libraries, NCCL falls back to TCP.
RUN apt-get update \
 && apt-get install -y --no-install-recommends bubblewrap build-essential openssh-client python3-dev python3-venv rsync \
    ibverbs-providers libibverbs1 librdmacm1 \
 && rm -rf /var/lib/apt/lists/*

# Ubuntu's own account.
USER 1000:1000
ENV HOME=/home/ubuntu
ENV PATH=$HOME/venv/bin:$PATH
WORKDIR $HOME
COPY --chown=1000:1000 . source
RUN python3 -m venv venv \
 && venv/bin/pip install --no-cache-dir -c source/requirements/constraints.txt './source[vllm,linear-attention,lora,math,ifeval]'
# Each new pod would otherwise compile or download these kernels. `vllm download-kernels` runs the same command.
RUN PIP_NO_CACHE_DIR=1 venv/bin/python -m flashinfer download-kernels

# Without this file a head asks the cloud providers' metadata addresses where it is, even with usage statistics off.
# The launcher mounts the token in .ray, which Docker would otherwise create for root.
RUN echo '{}' > ray_bootstrap_config.yaml && mkdir .ray
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
# `ray job stop` would kill the driver after 3 s. It gives up by itself if its checkpoint makes no progress.
ENV RAY_JOB_STOP_WAIT_TIME_S=1920
