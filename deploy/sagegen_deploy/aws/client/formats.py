"""The versions of the formats that sagegen stores on AWS: an endpoint's tags, and a bundle's contents.json.

A record with no version has format 1. A reader ignores the keys that it does not know, so a release may add
one freely. It raises the version only when an earlier release would misread the record.
"""

from sagegen.errors import quote
from sagegen.version import __version__
from sagegen_deploy.aws.client.exceptions import DeployError

TAGS_FORMAT = 1
CONTENTS_FORMAT = 1


class StoredFormatError(DeployError):
    """A stored record is damaged, or has a later format than this release reads."""


def check_format(record: str, found: object, latest: int) -> None:
    """Refuses a format that this release does not read. `record` names the record for the message."""
    if str(found) in [str(number) for number in range(1, latest + 1)]:
        return
    shown = found if str(found).isdecimal() else quote(found)
    raise StoredFormatError(
        f"{record} has format {shown}, and sagegen {__version__} reads up to format {latest}. "
        "Upgrade sagegen."
    )
