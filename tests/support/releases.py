"""What earlier releases stored. Each folder of tests/releases/ was made by that commit, and never is again.

bundle.tgz is a tiny model with an adapter, less the bundle's copy of sagegen. endpoint.json has the calls
that deployed it with --max-instances 3, the objects beside it, and the actions of that manual's IAM policy.
"""

import json

from support import ROOT

FIRST, SECOND = ALL = ("2a5402b", "392387d")


def bundle(release):
    return ROOT / "tests/releases" / release / "bundle.tgz"


def record(release):
    return json.loads(bundle(release).with_name("endpoint.json").read_text())
