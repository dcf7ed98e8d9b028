"""The parameters of CreateModel, and the name and tags that a model or an endpoint config is created with."""

from sagegen_deploy.aws.arguments import ModelOptions
from sagegen_deploy.aws.client import Json, naming


def access_params(role: str, options: ModelOptions) -> Json:
    """Returns a model's role and network. The config of an inference component takes the same keys."""
    params: Json = {"ExecutionRoleArn": role}
    if options.subnets:
        params["VpcConfig"] = {
            "Subnets": sorted(options.subnets),
            "SecurityGroupIds": sorted(options.security_groups),
        }
    if options.network_isolation:
        params["EnableNetworkIsolation"] = True
    return params


def access_of(model: Json) -> Json:
    """Returns the `access_params` of a described model."""
    keys = ("ExecutionRoleArn", "VpcConfig", "EnableNetworkIsolation")
    return {key: model[key] for key in keys if model.get(key)}


def model_params(access: Json, image: str, bundle_uri: str, variables: dict[str, str]) -> Json:
    """Returns the parameters of CreateModel, but for the name and the tags."""
    container = {"Image": image, **_location(bundle_uri), "Environment": variables}
    return {"ExecutionRoleArn": access["ExecutionRoleArn"], "PrimaryContainer": container} | access


def named_and_tagged(kind: str, owner: str, params: Json, tags: dict[str, str]) -> Json:
    """Adds a name and `tags` to the parameters of a Model or an EndpointConfig. The name follows `params`."""
    return {f"{kind}Name": naming.versioned(owner, params), **params, "Tags": naming.tag_list(tags)}


def _location(bundle_uri: str) -> Json:
    """Returns the part of a container's definition that says where the model is."""
    if not bundle_uri.endswith("/"):
        return {"ModelDataUrl": bundle_uri}
    source = {"S3Uri": bundle_uri, "S3DataType": "S3Prefix", "CompressionType": "None"}
    return {"ModelDataSource": {"S3DataSource": source}}
