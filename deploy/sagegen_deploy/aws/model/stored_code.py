"""Whether a bundle holds a script or requirements of the user's own."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from sagegen.hooks.user_code import SHIPPED_DIGESTS
from sagegen.sources.files import INFERENCE, REQUIREMENTS
from sagegen_deploy.aws.client import Account
from sagegen_deploy.aws.model.contents import read_files
from sagegen_deploy.bundle import Bundle
from sagegen_deploy.bundle.pins import OURS

_SCRIPT = f"code/{INFERENCE}"
_REQUIREMENTS = f"code/{REQUIREMENTS}"


@dataclass(frozen=True)
class UserFiles:
    script: bool
    requirements: bool


def of_bundle(bundle: Bundle) -> UserFiles:
    """Returns which of the two files in a planned bundle are the user's own."""
    entries = [entry for entry in bundle.entries if entry.name in (_SCRIPT, _REQUIREMENTS)]
    return _user_files({entry.name: entry.read() for entry in entries})


def read(account: Account, uri: str) -> UserFiles:
    """Returns which are the user's own in the bundle at `uri`. One that is not sagegen's has neither."""
    return _user_files(read_files(account, uri, [_SCRIPT, _REQUIREMENTS]))


def _user_files(files: Mapping[str, bytes]) -> UserFiles:
    """Tells the user's script and requirements from sagegen's, among `files` by their names in a bundle."""
    script = files.get(_SCRIPT, b"")
    is_shipped = hashlib.sha256(script).hexdigest() in SHIPPED_DIGESTS
    runs_a_handler = b"load_handler(" in script  # the file is sagegen's, and the handler the user's
    user_lines = files.get(_REQUIREMENTS, b"").partition(OURS.encode())[0]
    return UserFiles(runs_a_handler or (bool(script) and not is_shipped), bool(user_lines.strip()))
