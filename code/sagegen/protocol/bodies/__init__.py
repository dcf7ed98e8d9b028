"""What a request asks for, as pydantic models. They also give the OpenAPI page its schemas."""
