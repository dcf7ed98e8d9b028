"""Checks of single options' values: a bucket, the tags and the variables.

A check whose value may hold a secret raises DeployError, since pydantic would quote the value in its message.
"""

import re

from sagegen.errors import quote
from sagegen_deploy.errors import DeployError
from sagegen_deploy.secret_text import holds_a_credential, looks_secret

_TAG_TEXT = r"[\w .:/=+@-]"


def check_bucket(name: str) -> str:
    """Returns the bucket's bare name, which may be given as s3://NAME/."""
    name = name.removeprefix("s3://").rstrip("/")
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", name):
        raise ValueError("must be a bucket's name, with no path")
    return name


def check_tags(tags: dict[str, str]) -> dict[str, str]:
    """Returns the tags, if AWS takes them and none is reserved or holds a secret."""
    for key, value in tags.items():
        if holds_a_credential(key) or holds_a_credential(value):
            raise DeployError("A --tag looks like a secret, and anyone who may list tags could read it.")
        if key.lower().startswith(("aws:", "sagegen:")):
            raise ValueError(f"the prefix of {quote(key)} is reserved")
        if not re.fullmatch(_TAG_TEXT + "{1,128}", key) or not re.fullmatch(_TAG_TEXT + "{0,256}", value):
            raise ValueError(
                f"{quote(key)} needs a key of at most 128 and a value of at most 256 letters, digits, "
                "spaces and _.:/=+-@"
            )
    return tags


def check_variables(variables: dict[str, str]) -> dict[str, str]:
    """Returns the variables of --env, if SageMaker takes them and none holds a secret."""
    for name, value in variables.items():
        if holds_a_credential(name):
            raise DeployError("--env was given a secret as a name. The container needs no Hub token.")
        if not re.fullmatch(r"[a-zA-Z_]\w{0,1023}", name, re.ASCII) or len(value.encode()) > 1024:
            raise DeployError(
                f"--env {quote(name)} must be a variable's name with at most 1,024 bytes of value."
            )
        if looks_secret(name, value):
            raise DeployError(
                f"--env {name} looks like a secret, and anyone who may describe the model could read it. "
                "The weights are in the bundle, so no Hub token is needed; keep others in Secrets Manager. "
                "If it is no secret, give the variable another name."
            )
        if name == "HF_MODEL_ID":
            raise DeployError(
                "--env HF_MODEL_ID would make the image skip the bundle. Give that id as MODEL."
            )
    return variables
