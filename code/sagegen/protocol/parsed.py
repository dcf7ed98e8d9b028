"""The header in which SageMaker names the adapter that a request is for."""

ADAPTER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
