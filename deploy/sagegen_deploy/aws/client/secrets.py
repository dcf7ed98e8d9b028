"""Tells a secret in a variable or a tag, which everyone who may describe a model could read."""

import re

_SECRET_NAME = re.compile(
    r"(^|[\W_])(TOKEN|SECRET|PASSWORD|PASSWD|PASS|PASSPHRASE|CREDENTIALS?|AUTHORIZATION"
    r"|(API|ACCESS|SECRET|PRIVATE|LICENSE|ENCRYPTION|SIGNING)[\W_]?KEY)S?(?<!TOKENS)$",
    re.IGNORECASE,
)
# By their issuers' prefixes: Hugging Face, GitHub, GitLab, OpenAI and Anthropic, Slack, Google and AWS.
_CREDENTIAL = re.compile(
    r"\b(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-|AIza)(?=[\w-]*[A-Za-z0-9]{20})"
    r"|\bA[KS]IA[A-Z0-9]{16}\b"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY"
    r"|://[^/\s:@]*:[^/\s@]+@"  # an address with a password
)
_REFERENCE = ("arn:", "/", "s3://")  # how a value begins that only says where the secret is


def holds_a_credential(text: str) -> bool:
    return bool(_CREDENTIAL.search(text))


def looks_secret(name: str, value: str) -> bool:
    """Whether the value has the form of a credential, or the name says that it is one."""
    if holds_a_credential(value):
        return True
    is_reference = value.startswith(_REFERENCE) and len(value) != 40  # an AWS secret key may begin with /
    is_switch = value.lower() in ("", "0", "1", "true", "false", "yes", "no")
    return bool(_SECRET_NAME.search(name)) and not is_reference and not is_switch
