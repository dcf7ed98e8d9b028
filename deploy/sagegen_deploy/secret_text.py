"""Tells a secret in a variable or a tag, which everyone who may describe a model could read."""

import re

from sagegen_deploy.bundle.entry import Entry
from sagegen_deploy.bundle.secrets import MODEL_PASS, SECRETS_NAME, find_secrets

_SECRET_NAME = re.compile(
    r"(^|[\W_])(TOKEN|SECRET|PASSWORD|PASSWD|PASS|PASSPHRASE|CREDENTIALS?|AUTHORIZATION"
    r"|(API|ACCESS|SECRET|PRIVATE|LICENSE|ENCRYPTION|SIGNING)[\W_]?KEY)S?(?<!TOKENS)$",
    re.IGNORECASE,
)
_VOCABULARY_TOKEN = re.compile(
    r"(^|_)(BOS|EOS|PAD|UNK|SEP|CLS|MASK|STOP|START|END|SPECIAL|FIRST|LAST|PER)_TOKEN$", re.IGNORECASE
)
_PASSWORD_IN_ADDRESS = re.compile(r"://[^/\s:@]*:[^/\s@]+@")
_HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9]{20,}")  # of any length
_REFERENCE = ("arn:", "/", "s3://")  # how a value begins that only says where the secret is


def holds_a_credential(text: str) -> bool:
    """Returns whether the text has a key or token that the bundles' scanner knows, or a URL's password."""
    if _PASSWORD_IN_ADDRESS.search(text) or _HUB_TOKEN.search(text):
        return True
    return bool(find_secrets(Entry.of("text", text.encode(errors="replace"))))


def looks_secret(name: str, value: str) -> bool:
    """Returns whether a variable's value has the form of a credential, or its name says that it is one."""
    if holds_a_credential(value):
        return True
    if MODEL_PASS.search(name) or _VOCABULARY_TOKEN.search(name):
        return False
    if name.upper().endswith("SECRET") and SECRETS_NAME.fullmatch(value):
        return False
    is_reference = value.startswith(_REFERENCE) and len(value) != 40  # an AWS secret key may begin with /
    is_switch = value.lower() in ("", "0", "1", "true", "false", "yes", "no")
    return bool(_SECRET_NAME.search(name)) and not is_reference and not is_switch
