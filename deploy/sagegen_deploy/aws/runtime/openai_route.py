"""SageMaker's own route for OpenAI's clients: its address, and the bearer token that it takes.

SageMaker passes a chat on to the container's /v1/chat/completions, on real-time endpoints only. The caller
needs sagemaker:CallWithBearerToken as well as sagemaker:InvokeEndpoint.
"""

import base64

from botocore.auth import SigV4QueryAuth
from botocore.awsrequest import AWSRequest

from sagegen.errors import quote
from sagegen.sources.chat_template import read_chat_template
from sagegen_deploy.aws.client import Account, DeployError, explained
from sagegen_deploy.aws.runtime.invoke import Route
from sagegen_deploy.bundle import Bundle

TOKEN_SECONDS = 900  # making one asks AWS nothing, so each request can have its own
_LONGEST = 12 * 3600
_HOST = "sagemaker.amazonaws.com"  # in every region; it is signed, and never called


def base_url(route: Route) -> str:
    """Returns the address that OpenAI's client takes for the endpoint of `route`."""
    runtime = route.account.client("sagemaker-runtime").meta.endpoint_url.rstrip("/")
    inner = f"/inference-components/{route.name}" if route.component else ""
    return f"{runtime}/endpoints/{route.name}{inner}/openai/v1"


def obstacle(route: Route) -> str | None:
    """Returns why OpenAI's clients cannot reach the endpoint of `route`, or None if they can."""
    if not route.streams:
        return "SageMaker has that route only for real-time endpoints"
    if route.container.has_only_invocations:
        return f"{route.container.name} that serves it has no such route. Deploy it with --server sagegen"
    return None


def token(account: Account, seconds: int = TOKEN_SECONDS) -> str:
    """Returns a bearer token: a presigned CallWithBearerToken. It ends early if the credentials do."""
    if type(seconds) is not int or not 1 <= seconds <= _LONGEST:
        raise DeployError(f"seconds must be a whole number from 1 to {_LONGEST:,}; got {quote(seconds)}.")
    request = AWSRequest("POST", f"https://{_HOST}/", params={"Action": "CallWithBearerToken"})
    with explained():
        SigV4QueryAuth(account.credentials(), "sagemaker", account.region, seconds).add_auth(request)
    signed = f"{request.url.removeprefix('https://')}&Version=1"
    return f"sagemaker-api-key-{base64.b64encode(signed.encode()).decode()}"


def takes_chats(bundle: Bundle) -> bool:
    """Whether an engine answers, with a template that writes a chat as the model was trained on it."""
    source = bundle.source
    if bundle.scripts.own_model:
        return False
    return bool(read_chat_template(source.tokenizer) or source.settings.prompt_template)
