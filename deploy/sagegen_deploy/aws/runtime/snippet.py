"""The Python lines that call an endpoint, printed once it is up."""

import json

from sagegen_deploy.aws.client import Account
from sagegen_deploy.aws.runtime import openai_route
from sagegen_deploy.aws.runtime.invoke import Route
from sagegen_deploy.aws.runtime.vllm import Translation

_PROMPT = '"What is the capital of France?"'
_BODY = {"inputs": json.loads(_PROMPT), "parameters": {"max_new_tokens": 32}}


def snippet(route: Route, test_body: object, *, chat: bool) -> str:
    """One program. `chat` says that SageMaker's route for OpenAI's clients reaches a model that chats."""
    account, name = route.account, route.name
    handle = f'endpoint = Endpoint("{name}", region="{account.region}"{_profile("profile", account)})\n'
    if route.queue:  # a request goes through S3, which the handle sees to
        inputs = repr(test_body) if isinstance(test_body, dict) else _PROMPT
        return f"from sagegen_deploy import Endpoint\n\n{handle}print(endpoint.predict({inputs}))"
    session = f'boto3.Session(region_name="{account.region}"{_profile("profile_name", account)})'
    inner = f'    InferenceComponentName="{name}",\n' if route.component else ""
    body = _BODY if test_body is None else test_body
    body = Translation(body).request if route.vllm else body
    lines = (
        "import json\n\nimport boto3\n\n"
        f'runtime = {session}.client("sagemaker-runtime")\n'
        "response = runtime.invoke_endpoint(\n"
        f'    EndpointName="{name}",\n{inner}'
        '    ContentType="application/json",\n'
        f"    Body=json.dumps({json.dumps(body) if test_body is None else repr(body)}),\n"
        ")\n"
        'print(response["Body"].read().decode())'
    )
    if not chat or test_body is not None:  # a script with its own body takes no chat
        return lines
    return (
        f"{lines}\n\n"
        "# Or with OpenAI's client (pip install openai), which also takes sagemaker:CallWithBearerToken:\n"
        "from openai import OpenAI\nfrom sagegen_deploy import Endpoint\n\n"
        f"{handle}"
        "client = OpenAI(\n"
        f"    base_url={json.dumps(openai_route.base_url(route))},\n"
        "    api_key=endpoint.token,  # a new one for each request\n"
        ")\n"
        "answer = client.chat.completions.create(\n"
        f'    model="{name}", messages=[{{"role": "user", "content": {_PROMPT}}}], max_tokens=32\n'
        ")\n"
        "print(answer.choices[0].message.content)"
    )


def _profile(keyword: str, account: Account) -> str:
    return f", {keyword}={json.dumps(account.profile, ensure_ascii=False)}" if account.profile else ""
