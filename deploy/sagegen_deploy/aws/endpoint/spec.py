"""A deployment to an endpoint, with everything about it decided. `decide.py` makes one."""

from dataclasses import dataclass
from typing import Literal, Self

from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.choices import Bounds
from sagegen_deploy.aws.client.quotas import Quotas
from sagegen_deploy.aws.containers import Container
from sagegen_deploy.aws.endpoint.description import EndpointDescription
from sagegen_deploy.aws.endpoint.versions import Version
from sagegen_deploy.aws.model_spec import ModelSpec


@dataclass(frozen=True)
class Rollout:
    """How an update moves traffic to the new version."""

    alarms: Literal["off", "if permitted", "required"]
    canary: int = 0  # the percent of the traffic that moves first; 0 for no canary
    rolling: bool = False

    @classmethod
    def of(cls, options: EndpointOptions) -> Self:
        """Returns the rollout that the options ask for. Steps wait on alarms, and so require them."""
        if options.alarms is False:
            return cls("off")
        if options.alarms or options.canary or options.rolling:
            return cls("required", options.canary or 0, bool(options.rolling))
        return cls("if permitted")

    @classmethod
    def back_from(cls, present: EndpointDescription) -> Self:
        """Returns the rollout of a way back, which takes steps if the last update did.

        It has no alarms, which could only return to the version that is being left.
        """
        return cls("off", rolling=present.was_rolled)

    @property
    def gradual_flag(self) -> str | None:
        """The flag that moves traffic in steps, or None if it moves all at once."""
        if self.alarms == "off":  # a way back, whose steps no flag has asked for
            return None
        if self.canary:
            return "--canary"
        return "--rolling" if self.rolling else None


@dataclass(frozen=True, kw_only=True)
class EndpointSpec:
    """What an endpoint is to serve, and how it gets there. The calls follow from it and from AWS's state."""

    name: str
    version: Version
    container: Container  # that runs the version's model
    model: ModelSpec | None  # the version's files; None when AWS has all that the version needs
    instances: Bounds
    quotas: Quotas
    rollout: Rollout
    tags: dict[str, str]  # the user's
    adopts: bool  # it may take over an endpoint that sagegen did not make
    test_body: object  # the user's own test request, if there is one
    wants_trial: bool  # a new bundle is to be started on this machine first
    may_run_users_code: bool  # which may take another body than that of sagegen's test request
    is_rollback: bool = False
