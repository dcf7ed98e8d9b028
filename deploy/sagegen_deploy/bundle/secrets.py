"""Stops a bundle that would hold a secret. Kingfisher's scanner finds them, and asks no server."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kingfisher_sdk import Finding, Rules, ScanInput, Scanner

from sagegen.errors import LoadError
from sagegen.sources.digests import LARGE
from sagegen.sources.files import REQUIREMENTS
from sagegen_deploy.bundle.entry import Entry
from sagegen_deploy.bundle.ignore_files import read_lines
from sagegen_deploy.bundle.pins import Pins
from sagegen_deploy.bundle.shipped import runtime_files
from sagegen_deploy.bundle.walk import ALLOW_FILE, IGNORE_FILE

logger = logging.getLogger(__name__)

LARGEST_SCANNED = 32 << 20  # bytes
_MOST_SHOWN = 20
# As in a README's postgres://user:password@host.
_PLACEHOLDER = re.compile(r"(my|your)?[-_]?(pass|passwd|password|pwd|secret|token)", re.IGNORECASE)
# Names that end like a password's, and mean a pass of a model over its input.
MODEL_PASS = re.compile(
    r"(first|second|third|last|final|next|forward|backward|fwd|bwd|single|multi|one|two|per|low|high|band"
    r"|prefill|decode|decoder|encoder|draft|warmup)_pass\b",
    re.IGNORECASE,
)
# The name of a secret in Secrets Manager, such as prod/llm-v2. A key with a slash has capitals too.
SECRETS_NAME = re.compile(r"[a-z][a-z0-9_.-]*(/[a-z0-9_.-]+)+")
_FILE_OR_ATTRIBUTE = re.compile(r"[\w/-]+\.(json|txt|ya?ml|toml|pem|key|env)|[a-z_]\w*(\.[a-z_]+\d?)+")
_TOKEN_AS_VALUE = re.compile(rb'(?<=:)(\s*)"hf_[A-Za-z0-9]{34}"')


@dataclass(frozen=True)
class Secret:
    """Where a secret was found. It never holds the value."""

    entry: Entry
    line: int
    kind: str

    @property
    def allowance(self) -> str:
        """Returns the line that lets this secret pass, when it is in a .sagegenallow file."""
        return f"{self.entry.name}:{self.line}:{self.kind}"


def without_saved_token(entry: Entry) -> Entry:
    """Removes the Hub token that old transformers saved into a model's configs, where it is of no use."""
    if entry.size > LARGE or not entry.name.endswith("config.json") or entry.name.startswith("code/"):
        return entry
    content, num_tokens = _TOKEN_AS_VALUE.subn(rb"\1null", entry.read())
    if not num_tokens:
        return entry
    logger.warning("%s held a Hugging Face token, which is left out of the bundle.", entry.name)
    return Entry.of(entry.name, content)


def refuse_secrets(entries: Iterable[Entry], pins: Pins, folders: Iterable[Path]) -> None:
    """Raises LoadError for any secret in a bundle that the allow file of none of `folders` lists."""
    secrets = _unlisted_secrets(entries, folders)
    if secrets:
        advice = (
            f"Remove each, or name its file in a {IGNORE_FILE}. A script can read a secret from a variable "
            f"or from Secrets Manager, and pip can install a wheel from --code. To pack one all the same, "
            f"add its line to {ALLOW_FILE}, in --code or the current folder:"
        )
        raise LoadError(_refusal_message("the bundle", secrets, pins, advice))


def refuse_adapter_secrets(entries: Iterable[Entry]) -> None:
    """Raises LoadError for any secret in the files of an adapter that is uploaded on its own."""
    secrets = _unlisted_secrets(entries, [Path.cwd()])
    if secrets:
        advice = (
            f"Remove each. To upload one all the same, add its line to {ALLOW_FILE} in the current folder:"
        )
        raise LoadError(_refusal_message("the adapter's archive", secrets, Pins(), advice))


def _unlisted_secrets(entries: Iterable[Entry], folders: Iterable[Path]) -> list[Secret]:
    """Finds the secrets in the user's files that the allow file of none of `folders` lists."""
    allowed = {line.strip() for folder in folders for line in read_lines(folder / ALLOW_FILE)}
    sagegens_files = {path.resolve() for path in runtime_files().values()}
    secrets = []
    for entry in entries:
        if entry.content not in sagegens_files:
            secrets += [secret for secret in find_secrets(entry) if secret.allowance not in allowed]
    return secrets


def _refusal_message(archive: str, secrets: list[Secret], pins: Pins, advice: str) -> str:
    """Returns the message: where each secret is, the `advice`, and the lines that would let them pass."""
    shown = secrets[:_MOST_SHOWN]
    lines = [f"Whoever can read {archive} would get these secrets:"]
    lines += [f"  {_origin(secret, pins)}: {secret.kind}" for secret in shown]
    if len(secrets) > len(shown):
        lines.append(f"  and {len(secrets) - len(shown):,} more")
    lines.append(advice)
    lines += [f"  {secret.allowance}" for secret in shown]
    return "\n".join(lines)


def find_secrets(entry: Entry) -> list[Secret]:
    """Returns the secrets in one file, in the order of their lines. Weights and huge files are skipped."""
    if entry.size > LARGEST_SCANNED or entry.name.endswith(".safetensors"):
        return []
    content = entry.read()
    name = entry.name.encode(errors="replace").decode()
    # Some rules need the file's name. But given one, the scanner passes over such files as poetry.lock.
    findings = [*_scanner().scan(content), *_scanner().scan_input(ScanInput(name, data=content))]

    on_line: dict[int, list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: finding.rule_id):
        # An invisible finding is a part, such as a host's name, that some rule looks for nearby.
        if finding.visible and not _is_false_alarm(finding, content):
            others = on_line[finding.location["line"]]
            if not any(_is_duplicate(finding, other) for other in others):
                others.append(finding)
    return [Secret(entry, line, _kind(finding)) for line in sorted(on_line) for finding in on_line[line]]


def _is_false_alarm(finding: Finding, content: bytes) -> bool:
    """Returns whether the value is a placeholder, or only stands under a name that is like a password's."""
    if _PLACEHOLDER.fullmatch(finding.secret):
        return True
    if _kind(finding) not in ("password", "default-password", "unquoted-password"):
        return False
    lines = content.split(b"\n")
    line = lines[min(finding.location["line"], len(lines)) - 1].decode(errors="replace")
    before_value = line.partition(finding.secret)[0]
    name = re.split(r"[;{(]|, (?=\W?\w+\W*[:=])", before_value)[-1].lower()
    if MODEL_PASS.search(name):
        return True
    if "pass" in name or "pwd" in name:
        return False
    return bool(SECRETS_NAME.fullmatch(finding.secret) or _FILE_OR_ATTRIBUTE.fullmatch(finding.secret))


@cache
def _scanner() -> Scanner:
    """Returns Kingfisher's scanner, with sagegen's rules added to its own."""
    # Only Kingfisher's Validator, which is never made here, would try a secret on its service.
    return Scanner(Rules([Path(__file__).with_name("secret_rules.yml")]))


def _is_duplicate(finding: Finding, other: Finding) -> bool:
    """Returns whether two findings on one line are of one kind, or two rules' names for one secret."""
    return (
        finding.rule_id == other.rule_id or finding.secret in other.secret or other.secret in finding.secret
    )


def _kind(finding: Finding) -> str:
    """Returns the kind of secret, such as "password": the rule's id, less the name of its collection."""
    return finding.rule_id.partition(".")[2]


def _origin(secret: Secret, pins: Pins) -> str:
    """Returns the user's own file and line that hold the secret, for a message."""
    entry = secret.entry
    if isinstance(entry.content, Path):
        return f"{entry.content}, line {secret.line}"
    if entry.name.endswith(REQUIREMENTS) and secret.line <= len(pins.origins):
        return pins.origins[secret.line - 1]
    return f"{entry.name}, line {secret.line}"
