"""Runs a deployment: takes an endpoint to its spec and tests it, or rolls it back to what last worked.

`decide.py` makes the spec, `deployment_plan.py` lists the calls, and `launcher.py` makes them.
"""

import time
from dataclasses import replace
from datetime import datetime
from typing import Literal, NoReturn, Self

from botocore.exceptions import ClientError

from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.choices import Bounds
from sagegen_deploy.aws.client import Account, ApiCall, DeployError, Json, explained, leaving, naming
from sagegen_deploy.aws.client.cloudwatch import Log
from sagegen_deploy.aws.endpoint import autoscaling, decide, guardrails, spare_capacity, tagging, versions
from sagegen_deploy.aws.endpoint.adapter_hosts import check_added_adapters
from sagegen_deploy.aws.endpoint.adapters import (
    AdapterFailedError,
    adapters_of,
    restore_adapters,
)
from sagegen_deploy.aws.endpoint.autoscaling import Autoscaling
from sagegen_deploy.aws.endpoint.changes import print_changes
from sagegen_deploy.aws.endpoint.delete import delete_endpoint, disown, prune
from sagegen_deploy.aws.endpoint.deployment_plan import (
    DeploymentPlan,
    add_tags,
    component_replacement,
    update_calls,
)
from sagegen_deploy.aws.endpoint.description import (
    EndpointDescription,
    model_data_of,
    read_endpoint,
    wait_until_idle,
)
from sagegen_deploy.aws.endpoint.launcher import Launcher
from sagegen_deploy.aws.endpoint.spec import EndpointSpec, Rollout
from sagegen_deploy.aws.endpoint.versions import Version
from sagegen_deploy.aws.runtime import openai_route
from sagegen_deploy.aws.runtime.invoke import ANSWER_ERRORS, Route
from sagegen_deploy.aws.runtime.smoke_test import try_adapters, try_model
from sagegen_deploy.aws.runtime.snippet import snippet
from sagegen_deploy.aws.runtime.trial import try_here
from sagegen_deploy.terminal import console

Outcome = Literal["created", "updated", "unchanged"]

_CLOCK_SLACK = 60


class Deployment:
    """One run that takes an endpoint to a spec. It remembers what it has done, to say what is left."""

    def __init__(self, account: Account, spec: EndpointSpec) -> None:
        self.account = account
        self.spec = spec
        self.created_at: datetime | None = None  # of the endpoint, if there was none before this run
        self.fell_back = False  # whether the toolkit answered in place of sagegen's server
        self._name = spec.name
        self._version = spec.version
        self._launcher = Launcher(account, spec)
        self._began = time.time()

    @classmethod
    def new(cls, given: Json, *, dry_run: bool = False) -> Self:
        """Decides the deployment that `given`, the fields of EndpointOptions, asks for.

        With no model among them, it changes the version that serves.
        """
        has_model = given.get("model") is not None
        if not has_model:
            given = given | {"model": "(the deployed one)"}
        options = EndpointOptions.parse(**given)
        account = Account(options.region, options.profile)
        if has_model:
            return cls(account, decide.decide_deployment(account, options, dry_run=dry_run))
        return cls(account, decide.decide_amendment(account, options, dry_run=dry_run))

    @classmethod
    def rollback(cls, account: Account, name: str, to: str | None, test_body: object = None) -> Self:
        """Decides a return to the version whose id starts with `to`, or else to the one before."""
        return cls(account, decide.decide_rollback(account, name, to, test_body))

    def calls(self) -> list[ApiCall]:
        """Returns what `run` would call, but for the upload, the waits, the tests and the tidying up."""
        plan = self._plan()
        self._review(plan)
        if self.spec.model:
            return [*self.spec.model.upload.role_and_bucket.setup, *plan.calls]
        return plan.calls

    def run(self) -> Outcome:
        """Creates or updates the endpoint, and tests it. Raises DeployError, which says what is left."""
        if self.spec.model:
            self.spec.model.upload.check()
        first_plan = self._plan()  # which also refuses what it can before the upload
        self._review(first_plan)
        model = self.spec.model
        if model and model.upload.data and first_plan.launch and self.spec.wants_trial:
            try_here(model, self.spec.test_body)
        self._launcher.may_be_billed = first_plan.present is not None
        with leaving(self._describe_leftovers):
            self._launcher.create_config_early(first_plan)
            self._upload()
            self._wait_for_other_change()  # an upload takes long enough for the autoscaler to start one
            changed = self._apply_plan(self._plan())
            if changed:
                tagging.tag_parts(self.account, self.spec)
            self._prune_old_versions()
            outcome = _outcome(first_plan.present, changed=changed)
            self._print_result(outcome)
        return outcome

    def snippet(self) -> str:
        """Returns a Python program that calls the endpoint, with OpenAI's client too where that works."""
        route = self._route()
        model = self.spec.model
        has_openai_route = not self.fell_back and openai_route.obstacle(route) is None
        chats = has_openai_route and model is not None and openai_route.takes_chats(model.bundle)
        return snippet(route, self.spec.test_body, chat=chats)

    def _route(self) -> Route:
        """Returns the way by which requests reach the new version."""
        return Route.to(self.account, self._name, self._version.config, self.spec.container)

    def _plan(self) -> DeploymentPlan:
        """Returns the calls that are still needed, going by what AWS has at this moment."""
        offline = self.spec.model is not None and self.spec.model.offline
        return DeploymentPlan.to(self.account, self.spec, assume_absent=offline)

    def _versions_to_keep(self, present: EndpointDescription) -> list[str]:
        """Returns the names of the versions that stay once this one works, newest first.

        A rollback leaves their order, so that the next one goes further back.
        """
        if self.spec.is_rollback:
            return present.versions
        return versions.kept_after(self.account, present, self._version)

    def _review(self, plan: DeploymentPlan) -> None:
        """Prints what the plan changes. Raises DeployError if an added adapter would not serve on."""
        present = plan.present
        if present and present.version and plan.calls:
            check_added_adapters(self.account, present, self.spec)
            print_changes(self.account, present, self.spec, self._versions_to_keep(present))
        flag = self.spec.rollout.gradual_flag
        if flag and plan.launch and not plan.alarms:
            console.print(f"{flag} has no traffic to shift, since no running model is replaced.")
        rolls = any(call.operation == "UpdateEndpoint" and guardrails.step_of(call) for call in plan.launch)
        if rolls and not flag:
            console.print("The instances are replaced in steps, which needs no quota for a second fleet.")

    def _upload(self) -> None:
        """Stores a new bundle, with its image and the record of its contents."""
        model = self.spec.model
        if model and model.upload.data:
            model.upload.run()
            self._version.contents.record(self.account, model.upload.uri, model.kms_key)

    def _wait_for_other_change(self) -> None:
        """Waits for a change that is under way, unless it is an interrupted run's change to this version."""
        present = read_endpoint(self.account, self._name)
        if present is None or not present.busy:
            return
        is_this_change = not present.has_component and present.heading_for == self._version.name
        if is_this_change and present.status != "Deleting":
            self._began = present.response["LastModifiedTime"].timestamp()
        else:
            wait_until_idle(self.account, self._name)

    def _apply_plan(self, plan: DeploymentPlan) -> bool:
        """Makes the plan's calls, and tests an untested version. Returns whether it did anything."""
        self.account.create(*plan.prepare)
        is_proven = plan.present is not None and plan.present.proven == self._version.name
        if plan.launch or not is_proven:
            started = self._start_version(plan)
            self._test_version(plan, started)
            if plan.present is None:
                self.created_at = started.response["CreationTime"]
        if plan.rescale:
            self._launcher.wait_until_idle()  # a busy endpoint cannot be registered
            autoscaling.apply(self.account, plan.rescale)
        for call in plan.resize:
            self._launcher.resize(call)
        return bool(plan.calls) or not is_proven

    def _start_version(self, plan: DeploymentPlan) -> EndpointDescription:
        """Makes the plan's `launch` calls, and returns the endpoint once it is in service on the version.

        Raises DeployError, after undoing what it can, if the version does not start.
        """
        try:
            self._launcher.launch(plan)
        except ClientError:
            self._launcher.may_be_billed = bool(self.account.describe("Endpoint", self._name))
            self._restore_scaling_and_tags(plan)
            raise
        present = self._launcher.wait_until_idle()
        if present.state != "InService":
            self._undo_and_raise(plan, present, f"{self._name} did not start: {_explained_failure(present)}")
        if not self._is_on_new_version(present):
            reason = f"The update of {self._name} failed and was rolled back: {_explained_failure(present)}"
            if self._launcher.may_have_alarms:
                reason += (
                    "\nIf an alarm went off for errors that are not this version's own, give --no-alarms."
                )
            self._undo_and_raise(plan, present, reason)
        return present

    def _is_on_new_version(self, present: EndpointDescription) -> bool:
        """Whether the endpoint has both the config and the model that this deployment brings."""
        return present.config == self._version.config_name and present.version == self._version.name

    def _test_version(self, plan: DeploymentPlan, present: EndpointDescription) -> None:
        """Sends a request to the model and to each adapter, and tags the version as proven if they answer.

        A toolkit says that it is healthy even when the model did not load. Raises DeployError, after undoing
        what it can, if a request fails.
        """
        spec = self.spec
        version = self._version
        kept_ids = " ".join(map(naming.version_id, self._versions_to_keep(present)))
        tag_as_proven = add_tags(present, {naming.PROVEN: version.name, naming.VERSIONS: kept_ids})
        route = self._route()
        try:
            restore_adapters(self.account, present, self._launcher.lost_adapters)
            added = adapters_of(self.account, self._name) if version.component else {}
            answered_by = try_model(route, spec.test_body, version.start_seconds)
            self.fell_back = answered_by == "fallback"
            try_adapters(route, spec.test_body, [*version.contents.adapters, *added], version.start_seconds)
        except (AdapterFailedError, *ANSWER_ERRORS) as error:
            reason = f"{self._name} started, but its test request failed: {error}"
            if spec.test_body is None and spec.may_run_users_code:
                reason += "\nIf your code takes another kind of body, give one with --test-body."
            if not spec.is_rollback:
                self._undo_and_raise(plan, present, reason)
            # The version that was left is no better a place, so the rollback stands.
            self.account.make(tag_as_proven)
            autoscaling.apply(self.account, plan.rescale)
            raise DeployError(f"{reason}\nIt stays on version {naming.version_id(version.name)}.") from error
        self._launcher.lost_adapters = {}
        self.account.make(tag_as_proven)

    def _undo_and_raise(self, plan: DeploymentPlan, present: EndpointDescription, reason: str) -> NoReturn:
        """Undoes a failed deployment, and raises DeployError with `reason` and the end of the log."""
        log = Log.of_endpoint(self.account, self._name, component=bool(present.component))
        report = f"{reason}\n{log.ending(self._began - _CLOCK_SLACK)}"
        with leaving(lambda: report):  # so that a failure to undo does not hide the first one
            undone = self._undo(plan, present)
        raise DeployError(f"{report}\n{undone}")

    def _undo(self, plan: DeploymentPlan, present: EndpointDescription) -> str:
        """Goes back to the last version that worked, or deletes a new endpoint. Returns how it was left."""
        if not present.proven:
            delete_endpoint(self.account, self._name)
            self._launcher.may_be_billed = False
            return "The endpoint has been deleted."
        if present.status == "Failed":
            # It is left as the record of its versions and its adapters, which the next deployment reads.
            return "It is Failed, and SageMaker cannot take it back. Deploying again creates it anew."
        proven = Version.read(self.account, present, present.proven)
        left_serverless = proven is not None and proven.mode != self._version.mode
        if proven and not left_serverless:
            for call in self._calls_back(self._spec_before(plan, present, proven), present):
                present = self._launcher.change(call)
        self._restore_scaling_and_tags(plan)
        if present.state == "InService":
            restore_adapters(self.account, present, self._launcher.lost_adapters)
            self._launcher.lost_adapters = {}
        if present.is_mixed:
            return f"Its instances are of both versions. `sagegen rollback {self._name}` tries to mend that."
        if not self._is_on_new_version(present):
            return f"It is {present.state} on its earlier config, {present.version}."
        if left_serverless:
            return "It stays on this version, since SageMaker cannot make it serverless again."
        return f"It could not be taken back to the config {present.proven}."

    def _calls_back(self, before: EndpointSpec, present: EndpointDescription) -> list[ApiCall]:
        """Returns the calls that undo an update. With no instance to spare, a component is made anew."""
        calls = []
        for call in update_calls(self.account, before, present):
            is_components = call.operation == "UpdateInferenceComponent"
            if is_components and spare_capacity.shortage(self.account, before, present, call):
                calls += component_replacement(before)
            else:
                calls.append(call)
        return calls

    def _spec_before(
        self, plan: DeploymentPlan, present: EndpointDescription, proven: Version
    ) -> EndpointSpec:
        """Returns a spec for the `proven` version, with the counts that the endpoint had before this run."""
        before = plan.present or present
        if proven.component:  # whose version is its model alone
            proven = replace(proven, config=self.account.describe("EndpointConfig", before.config))
        fewest, most = plan.scaling.bounds or (before.count, before.count)
        return replace(
            self.spec,
            version=proven,
            container=proven.container,
            model=None,
            instances=Bounds(fewest, max(most, 1)),
            rollout=Rollout.back_from(present),
        )

    def _restore_scaling_and_tags(self, plan: DeploymentPlan) -> None:
        """Gives an endpoint whose update failed its scaling and its tags back, and removes the alarms."""
        present = read_endpoint(self.account, self._name)
        if present is None or plan.present is None or plan.present.status == "Failed":
            return
        left = plan.scaling.none().read(self.account)
        autoscaling.apply(self.account, left.calls_to(self._earlier_scaling(plan.present, plan.scaling)))
        bounds = plan.present.tags.get(naming.INSTANCES)
        if not present.ours:
            disown(self.account, present)
        elif bounds and bounds != present.tags.get(naming.INSTANCES):
            self.account.make(add_tags(present, {naming.INSTANCES: bounds}))
        if self._launcher.may_have_alarms:
            guardrails.remove_alarms(self.account, self._name)
            self._launcher.may_have_alarms = False

    def _earlier_scaling(self, before: EndpointDescription, found: Autoscaling) -> Autoscaling:
        """Returns the scaling that this run `found`, with whatever an interrupted run had taken from it."""
        if not before.ours or not before.intended_bounds:
            return found
        whole = found.within(found.bounds or before.intended_bounds, self._version.concurrency)
        if not whole.bounds:
            return found
        return replace(whole, policies=whole.policies | found.policies)

    def _prune_old_versions(self) -> None:
        """Removes the versions that are no longer kept. The endpoint works, so a failure only warns."""
        try:
            with explained():
                prune(self.account, self._name, model_data_of(self._version.model))
            self._launcher.may_have_alarms = False
        except DeployError as error:
            console.print(f"Earlier versions were not removed, and are billed as storage. {error}")

    def _print_result(self, outcome: Outcome) -> None:
        """Says that the endpoint serves and is billed, and how an adopted one gets back to its old config."""
        name = self._name
        flags = self.account.flags
        state = "already serves this; nothing changed" if outcome == "unchanged" else "is in service"
        console.print(f"{name} {state}. It is billed until you run `sagegen delete {name} {flags}`.")
        present = read_endpoint(self.account, name)
        if present and naming.ADOPTED in present.tags:
            console.print("The way back to what it served before sagegen:")
            for command in self._commands_back_to(present.tags[naming.ADOPTED]):
                console.print(f"  {command} {flags}")

    def _commands_back_to(self, config: str) -> list[str]:
        """Returns the AWS CLI's commands that move the endpoint to `config`."""
        update = f"aws sagemaker update-endpoint --endpoint-name {self._name} --endpoint-config-name {config}"
        fewest, most = self.spec.instances
        if fewest < most and spare_capacity.changes_instance_type(self.account, self._version, config):
            return [Autoscaling.of(self._name, self._version.config).deregistration, update]
        return [update]

    def _describe_leftovers(self) -> str:
        """Returns what a run that stops now leaves billed, and how to carry on or to remove it."""
        left = "No endpoint is running."
        if self._launcher.may_be_billed:
            left = f"The endpoint {self._name} is billed while it exists; any change to it goes on."
        if self._launcher.may_have_alarms:
            left += f" So are its alarms, {' and '.join(guardrails.names(self._name))}."
        if self._launcher.lost_adapters:
            left += f" It may lack the adapters {', '.join(self._launcher.lost_adapters)}; see above."
        if self.spec.is_rollback:
            again = f"sagegen rollback {self._name} --to {naming.version_id(self._version.name)}"
            return f"{left}\nTo carry on:\n  {again} {self.account.flags}"
        if not self.spec.model:
            return f"{left}\nRunning this again carries on from here."
        upload = self.spec.model.upload
        return (
            f"{left} {upload.describe_leftovers()}\n"
            "Deploying again carries on from here. To remove all that sagegen has under this name:\n"
            f"  {upload.delete_command}"
        )


def _explained_failure(present: EndpointDescription) -> str:
    """Returns SageMaker's reason for a failed start, with the ways out of a shortage of instances."""
    if "InsufficientInstanceCapacity" not in present.failure:
        return present.failure
    return (
        f"{present.failure}\nAWS has none of that instance type to spare. Try again later, take another "
        "--region, or name several types, as in --instance-type A,B."
    )


def _outcome(before: EndpointDescription | None, *, changed: bool) -> Outcome:
    """Names what a run did to an endpoint that was as `before` says. One that never served counts as new."""
    if before is None or before.status in ("Failed", "Creating", "Deleting") or not before.version:
        return "created"
    return "updated" if changed else "unchanged"
