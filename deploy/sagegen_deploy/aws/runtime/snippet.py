"""The Python lines that call an endpoint, printed once it is up."""

import json

from sagegen_deploy.aws.client import Account
from sagegen_deploy.aws.runtime import openai_route
from sagegen_deploy.aws.runtime.invoke import Route

_PROMPT = '"What is the capital of France?"'
_BODY = {"inputs": json.loads(_PROMPT), "parameters": {"max_new_tokens": 32}}


def snippet(route: Route, test_body: object, *, chat: bool) -> str:
    """Returns a program that calls the endpoint. `chat` adds a call through OpenAI's client."""
    if route.queue:  # a request goes through S3, which the handle sees to
        inputs = repr(test_body) if isinstance(test_body, dict) else _PROMPT
        return (
            f"from sagegen_deploy import Endpoint\n\n{_handle_line(route)}print(endpoint.predict({inputs}))"
        )
    if not chat or test_body is not None:  # a script with its own body takes no chat
        return _boto3_lines(route, test_body)
    return f"{_boto3_lines(route, test_body)}\n\n{_openai_lines(route)}"


def _handle_line(route: Route) -> str:
    """Returns the line that makes an `Endpoint`."""
    account = route.account
    return f'endpoint = Endpoint("{route.name}", region="{account.region}"{_profile("profile", account)})\n'


def _boto3_lines(route: Route, test_body: object) -> str:
    """Returns the lines that send `test_body`, or else a question, with boto3 in the container's format."""
    account = route.account
    session = f'boto3.Session(region_name="{account.region}"{_profile("profile_name", account)})'
    component = f'    InferenceComponentName="{route.name}",\n' if route.component else ""
    if test_body is None:
        body = json.dumps(route.container.request_format(_BODY).request)
    else:
        body = repr(route.container.request_format(test_body).request)
    return (
        "import json\n\nimport boto3\n\n"
        f'runtime = {session}.client("sagemaker-runtime")\n'
        "response = runtime.invoke_endpoint(\n"
        f'    EndpointName="{route.name}",\n{component}'
        '    ContentType="application/json",\n'
        f"    Body=json.dumps({body}),\n"
        ")\n"
        'print(response["Body"].read().decode())'
    )


def _openai_lines(route: Route) -> str:
    """Returns the lines that send a chat with OpenAI's client."""
    return (
        "# Or with OpenAI's client (pip install openai), which also takes sagemaker:CallWithBearerToken:\n"
        "from openai import OpenAI\nfrom sagegen_deploy import Endpoint\n\n"
        f"{_handle_line(route)}"
        "client = OpenAI(\n"
        f"    base_url={json.dumps(openai_route.base_url(route))},\n"
        "    api_key=endpoint.token,  # a new one for each request\n"
        ")\n"
        "answer = client.chat.completions.create(\n"
        f'    model="{route.name}", messages=[{{"role": "user", "content": {_PROMPT}}}], max_tokens=32\n'
        ")\n"
        "print(answer.choices[0].message.content)"
    )


def _profile(keyword: str, account: Account) -> str:
    """Returns the text of a further argument `keyword` that names the account's profile, if it has one."""
    if not account.profile:
        return ""
    return f", {keyword}={json.dumps(account.profile, ensure_ascii=False)}"
