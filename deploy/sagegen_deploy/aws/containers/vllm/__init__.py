"""`--engine vllm`: a bundle's weights and adapters in AWS's vLLM image."""

from sagegen_deploy.aws.containers.vllm.container import Vllm

__all__ = ["Vllm"]
