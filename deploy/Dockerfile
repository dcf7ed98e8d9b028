# sagegen's own server, with newer libraries than the stock image's and nothing to install at start.
# The model is not in the image. SageMaker mounts a bundle at /opt/ml/model and runs `serve`.
#
# The build context is the `sagegen` package:
#   CPU    docker build --file deploy/Dockerfile --tag sagegen code
#   CUDA   add --build-arg BASE_IMAGE=pytorch/pytorch:2.6.0-cuda12.4-cudnn9-runtime
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true

ENV PIP_BREAK_SYSTEM_PACKAGES=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_NO_CACHE_DIR=1 \
    PIP_ROOT_USER_ACTION=ignore \
    PYTHONUNBUFFERED=1

# A base that has torch keeps it. Any other gets the CPU build; an empty index leaves the choice to pip.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
RUN python3 -c "import torch" 2>/dev/null \
    || python3 -m pip install ${TORCH_INDEX_URL:+--index-url "${TORCH_INDEX_URL}"} torch==2.13.0

# Triton, which comes with a CUDA torch, compiles its launchers at run time and links them with -lcuda.
# A host may mount only libcuda.so.1, so a linker script, in a folder that only gcc searches, names that file.
RUN if python3 -c "import triton" 2>/dev/null && command -v apt-get; then \
        headers=$(python3 -c "import sysconfig; print(sysconfig.get_path('include'))") \
        && apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
            gcc libc6-dev $(test -f "$headers/Python.h" || echo libpython3-dev) \
        && rm -rf /var/lib/apt/lists/* \
        && echo "INPUT(libcuda.so.1)" > "$(dirname "$(gcc -print-libgcc-file-name)")/libcuda.so"; \
    fi

# All of code/requirements.txt is here. sagemaker-inference is for scripts that import its decoder or errors.
RUN python3 -m pip install \
    accelerate==1.16.0 \
    annotated-doc==0.0.7 \
    annotated-types==0.8.0 \
    anyio==4.16.0 \
    bitsandbytes==0.50.2 \
    click==8.5.1 \
    fastapi==0.168.4 \
    h11==0.16.0 \
    httptools==0.9.0 \
    huggingface_hub==2.8.0 \
    idna==3.22 \
    llguidance==1.9.1 \
    llvmlite==0.50.0 \
    numba==0.68.1 \
    opentelemetry-api==1.46.2 \
    peft==0.22.0 \
    prometheus-client==0.27.0 \
    protobuf==6.33.6 \
    psutil==7.2.2 \
    pydantic==2.14.4 \
    pydantic-core==2.50.5 \
    sagemaker-inference==1.10.1 \
    sentencepiece==0.2.2 \
    starlette==1.11.2 \
    transformers==5.27.1 \
    typing-extensions==4.16.0 \
    typing-inspection==0.4.5 \
    uvicorn==0.58.0

COPY sagegen /opt/sagegen/sagegen

# A bundle's own sagegen comes first, as in the stock image. The image's serves a plain model folder.
# The entry point adds both, since a model's own PYTHONPATH would replace one that was set here.
ENV HF_HOME=/tmp/huggingface \
    HF_HUB_DISABLE_TELEMETRY=1 \
    TRITON_CACHE_DIR=/tmp/cache/triton \
    XDG_CACHE_HOME=/tmp/cache

# glibc gives each request's thread its own heap, and every one keeps its largest prompt's memory.
ENV MALLOC_ARENA_MAX=2

EXPOSE 8080

# pip needs no network when the image has everything that the bundle lists. `exec` lets SIGTERM through.
ENTRYPOINT ["sh", "-ec", "\
    needs=/opt/ml/model/code/requirements.txt; \
    if [ -f $needs ]; then python3 -P /opt/sagegen/sagegen/launcher/start.py --install $needs; fi; \
    export PYTHONPATH=/opt/ml/model/code:/opt/sagegen${PYTHONPATH:+:$PYTHONPATH}; \
    exec python3 -m sagegen.server --host 0.0.0.0 \"$@\"", "sagegen"]
CMD ["serve"]
