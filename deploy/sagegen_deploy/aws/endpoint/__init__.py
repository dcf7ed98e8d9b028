"""CreateEndpointConfig, CreateEndpoint, UpdateEndpoint, InvokeEndpoint and DeleteEndpoint."""
