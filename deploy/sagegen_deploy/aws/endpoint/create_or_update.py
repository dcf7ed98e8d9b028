"""Takes an endpoint to a version and proves it, or rolls it back to what last worked.

This file carries out the calls that `deployment_plan.py` lists.
"""

import time
from dataclasses import replace
from datetime import datetime
from typing import Literal, NoReturn, Self

from botocore.exceptions import ClientError

from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.client import Account, ApiCall, DeployError, Json, explained, leaving, naming
from sagegen_deploy.aws.client.cloudwatch import Log
from sagegen_deploy.aws.client.exceptions import code, is_denied, is_duplicate, reword
from sagegen_deploy.aws.client.waiting import polling
from sagegen_deploy.aws.endpoint import autoscaling, guardrails, versions
from sagegen_deploy.aws.endpoint.adapters import adapters_of
from sagegen_deploy.aws.endpoint.amend import amended_version
from sagegen_deploy.aws.endpoint.autoscaling import Autoscaling
from sagegen_deploy.aws.endpoint.changes import announce
from sagegen_deploy.aws.endpoint.delete import delete_endpoint, disown, prune
from sagegen_deploy.aws.endpoint.deployment_plan import (
    DeploymentPlan,
    add_tags,
    changes_instance_type,
    unguarded,
    updates,
)
from sagegen_deploy.aws.endpoint.description import (
    EndpointDescription,
    model_data_of,
    read_endpoint,
    wait_until_idle,
)
from sagegen_deploy.aws.endpoint.endpoint_config import earlier_version, new_version
from sagegen_deploy.aws.endpoint.versions import Version
from sagegen_deploy.aws.model.sagemaker_model import SageMakerModel
from sagegen_deploy.aws.runtime import invoke
from sagegen_deploy.aws.runtime.smoke_test import try_adapters, try_model
from sagegen_deploy.terminal import console

Outcome = Literal["created", "updated", "unchanged"]

_CONFIG_VISIBLE_SECONDS = 30  # SageMaker's own reads of a new config are eventually consistent
_CLOCK_SLACK = 60


class Deployment:
    def __init__(
        self,
        account: Account,
        options: EndpointOptions,
        version: Version,
        model: SageMakerModel | None,
        *,
        is_rollback: bool = False,
    ) -> None:
        """`model` has the files of a new version. It is None when the version needs none."""
        self.account = account
        self.options = options
        self.version = version
        self.model = model
        self.created_at: datetime | None = None  # of the endpoint, if there was none before this run
        self._is_rollback = is_rollback
        self.fell_back = False  # whether the toolkit answered in place of sagegen's server
        self._name = options.name
        self._billed = False  # whether an endpoint may be running
        self._watching = False  # whether the update's alarms may exist
        self._began = time.time()

    @classmethod
    def new(cls, given: Json, *, dry_run: bool = False) -> Self:
        """`given` has the fields of EndpointOptions. With no model, it changes the version that serves."""
        if given.get("model") is None:
            options = EndpointOptions.parse(**given | {"model": "(the deployed one)"})
            account = Account(options.region, options.profile)
            options, files, version = amended_version(account, options, dry_run=dry_run)
            return cls(account, options, version, files)
        options, model, version = new_version(EndpointOptions.parse(**given), dry_run=dry_run)
        return cls(model.account, options, version, model)

    @classmethod
    def rollback(cls, account: Account, name: str, to: str | None, test_body: object = None) -> Self:
        return cls(account, *earlier_version(account, name, to, test_body), None, is_rollback=True)

    def calls(self) -> list[ApiCall]:
        """What `run` would call, apart from the upload, the waiting, the test requests and the tidying."""
        plan = self._plan()
        self._announce(plan)
        return [*(self.model.access.setup if self.model else ()), *plan.calls]

    def run(self) -> Outcome:
        account, plan = self.account, self._plan()  # which also refuses what it can before the upload
        self._announce(plan)
        before, self._billed = plan.present, plan.present is not None
        with leaving(self._leftovers):
            if self.model and self.model.uploads:
                self.model.upload()
                self.version.contents.record(account, self.model.uri, self.options.kms_key)
            # An upload takes long enough for the autoscaler to start a change.
            if (now := read_endpoint(account, self._name)) and now.busy:
                self._join(now)
            plan = self._plan()
            account.create(*plan.prepare)
            proven = plan.present is not None and plan.present.proven == self.version.name
            if plan.launch or not proven:
                launched = self._launch(plan)
                self._prove(plan, launched)
                if plan.present is None:
                    self.created_at = launched.response["CreationTime"]
            if plan.rescale:
                self._wait_until_idle()  # a busy endpoint cannot be registered
                autoscaling.apply(account, plan.rescale)
            for call in plan.resize:
                self._resize(call)
            self._prune()
            outcome: Outcome = "updated" if plan.calls or not proven else "unchanged"
            if before is None or before.status in ("Failed", "Creating", "Deleting") or not before.version:
                outcome = "created"
            self._report(outcome)
        return outcome

    def _plan(self) -> DeploymentPlan:
        offline = self.model is not None and self.model.access.offline
        return DeploymentPlan.to(self.account, self.options, self.version, first=offline)

    def _kept(self, present: EndpointDescription | None) -> list[str]:
        """A rollback leaves their order, so that the next one goes further back."""
        if present and self._is_rollback:
            return present.versions
        return versions.kept_after(self.account, present, self.version)

    def _announce(self, plan: DeploymentPlan) -> None:
        present, asked = plan.present, self.options.gradual
        if present and present.version and plan.calls:
            announce(self.account, present, self.options, self.version, self._kept(present))
        if asked and plan.launch and not plan.alarms:
            console.print(f"{asked} has no traffic to shift, since no running model is replaced.")

    def _join(self, busy: EndpointDescription) -> None:
        """Takes up an interrupted run's change where it is, and waits for any other to end."""
        if not busy.has_component and busy.heading_for == self.version.name and busy.status != "Deleting":
            self._began = busy.response["LastModifiedTime"].timestamp()
        else:
            wait_until_idle(self.account, self._name)

    def _launch(self, plan: DeploymentPlan) -> EndpointDescription:
        try:
            launch = plan.launch if self._watch(plan.alarms) else map(unguarded, plan.launch)
            autoscaling.apply(self.account, plan.unscale)
            self._billed = True
            for call in launch:
                present = self._change(call)
                if present and (present.status != "InService" or present.config != self.version.config_name):
                    break
        except ClientError:
            self._billed = bool(self.account.describe("Endpoint", self._name))
            self._restore(plan)
            raise
        present = self._wait_until_idle()
        if present.state != "InService":
            self._fail(plan, present, f"{self._name} did not start: {present.failure}")
        if (present.config, present.version) != (self.version.config_name, self.version.name):
            reason = f"The update of {self._name} failed and was rolled back: {present.failure}"
            if "alarm" in present.failure.lower():
                reason += "\nIf the errors are not the new version's own, deploy it with --no-alarms."
            self._fail(plan, present, reason)
        return present

    def _watch(self, alarms: list[ApiCall]) -> bool:
        """Whether the alarms could be made."""
        try:
            if alarms:
                guardrails.remove_alarms(self.account, self._name)  # or one would keep its last state
                self._watching = True
            for call in alarms:
                self.account.make(call)
        except ClientError as error:
            if not is_denied(error):
                raise
            self._go_on_unguarded(error)
            return False
        return True

    def _go_on_unguarded(self, error: ClientError) -> None:
        if self.options.gradual or self.options.alarms:  # they were asked for
            raise error
        console.print(f"This update has no alarms, so only a failed start or test undoes it. {reword(error)}")

    def _change(self, call: ApiCall) -> EndpointDescription | None:
        """Makes one of the plan's `launch` calls, and waits for its end."""
        if call.operation == "DeleteEndpoint":
            delete_endpoint(self.account, self._name)
            return None
        verb = "Creating" if call.operation.startswith("Create") else "Updating"
        config = call.params.get("EndpointConfigName")
        what = (
            f"endpoint {self._name} with the config {config}"
            if config
            else f"inference component {self._name}"
        )
        console.print(f"{verb} the {what}, which takes some minutes.")
        for waited in polling():
            try:
                self.account.make(call)
                break
            except ClientError as error:
                present = read_endpoint(self.account, self._name)
                if present and (present.heading_for == config if config else is_duplicate(error)):
                    break  # boto3 sent it again after losing the answer
                if "in-progress endpoint" in str(error) or (present and present.busy):
                    self._wait_until_idle()  # the autoscaler got there first
                elif "Could not find endpoint configuration" in str(error):
                    if waited > _CONFIG_VISIBLE_SECONDS:
                        raise
                elif "DeploymentConfig" in call.params and code(error) == "ValidationException":
                    self._go_on_unguarded(error)
                    call = unguarded(call)
                else:
                    raise
        return self._wait_until_idle()

    def _resize(self, call: ApiCall) -> None:
        count = self.options.instances[1]
        console.print(f"Setting the number of instances of {self._name} to {count}.")
        self._wait_until_idle()
        self.account.make(call)
        present = self._wait_until_idle()
        if present.running != count:
            raise DeployError(
                f"{self._name} has {present.running} instances instead of {count}: {present.failure}"
            )

    def _wait_until_idle(self) -> EndpointDescription:
        if present := wait_until_idle(self.account, self._name):
            return present
        self._billed = False
        raise DeployError(f"The endpoint {self._name} was deleted by someone else meanwhile.")

    def _prove(self, plan: DeploymentPlan, present: EndpointDescription) -> None:
        """A toolkit says that it is healthy even when the model did not load."""
        options, version = self.options, self.version
        added = adapters_of(self.account, self._name) if version.component else {}
        route = invoke.Route.to(self.account, self._name, version.config, version.model)
        proof = {
            naming.PROVEN: version.name,
            naming.VERSIONS: " ".join(map(naming.version_id, self._kept(present))),
        }
        try:
            self.fell_back = try_model(route, options.test_body, version.variables, version.start_seconds)
            adapters = [*version.contents.adapters, *added]
            try_adapters(route, options.test_body, adapters, version.start_seconds)
        except invoke.ANSWER_ERRORS as error:
            reason = f"{self._name} started, but its test request failed: {error}"
            if options.test_body is None and (options.code or not self.model):
                reason += "\nIf your code takes another kind of body, give one with --test-body."
            if not self._is_rollback:
                self._fail(plan, present, reason)
            # The version that was left is no better a place, so the rollback stands.
            self.account.make(add_tags(present, proof))
            autoscaling.apply(self.account, plan.rescale)
            raise DeployError(f"{reason}\nIt stays on version {naming.version_id(version.name)}.") from error
        self.account.make(add_tags(present, proof))

    def _fail(self, plan: DeploymentPlan, present: EndpointDescription, reason: str) -> NoReturn:
        log = Log.of_endpoint(self.account, self._name, component=bool(present.component))
        report = f"{reason}\n{log.ending(self._began - _CLOCK_SLACK)}"
        with leaving(lambda: report):  # so that a failure to undo does not hide the first one
            undone = self._roll_back(plan, present)
        raise DeployError(f"{report}\n{undone}")

    def _roll_back(self, plan: DeploymentPlan, present: EndpointDescription) -> str:
        if present.status == "Failed" and present.proven:
            # It is left as the record of its versions and its adapters, which the next deployment reads.
            return "It is Failed, and SageMaker cannot take it back. Deploying again creates it anew."
        if not present.proven:
            delete_endpoint(self.account, self._name)
            self._billed = False
            return "The endpoint has been deleted."
        failed, back = self.version.name, Version.read(self.account, present, present.proven)
        before, one_way = plan.present or present, back is not None and back.mode != self.version.mode
        if back and back.component:  # whose version is its model alone
            back = replace(back, config=self.account.describe("EndpointConfig", before.config))
        if back and not one_way:
            fewest, most = plan.scaling.bounds or (before.count, before.count)
            earlier = {"alarms": False, "min_instances": fewest, "max_instances": most}
            for call in updates(self.options.model_copy(update=earlier), back, present):
                present = self._change(call) or present
        self._restore(plan)
        if (present.config, present.version) != (self.version.config_name, failed):
            return f"It is {present.state} on its earlier config, {present.version}."
        if one_way:
            return "It stays on this version, since SageMaker cannot make it serverless again."
        return f"It could not be taken back to the config {present.proven}."

    def _restore(self, plan: DeploymentPlan) -> None:
        """Gives an endpoint whose update failed its scaling and its tags back."""
        present = read_endpoint(self.account, self._name)
        if present is None or plan.present is None or plan.present.status == "Failed":
            return
        left = plan.scaling.none() if plan.unscale else plan.scaling
        autoscaling.apply(self.account, left.calls_to(self._earlier_scaling(plan.present, plan.scaling)))
        bounds = plan.present.tags.get(naming.INSTANCES)
        if not present.ours:
            disown(self.account, present)
        elif bounds and bounds != present.tags.get(naming.INSTANCES):
            self.account.make(add_tags(present, {naming.INSTANCES: bounds}))
        if self._watching:
            guardrails.remove_alarms(self.account, self._name)
            self._watching = False

    def _earlier_scaling(self, before: EndpointDescription, found: Autoscaling) -> Autoscaling:
        """`found`, and whatever of it an interrupted run had already taken away."""
        if not before.ours or not before.intended_bounds:
            return found
        whole = found.within(found.bounds or before.intended_bounds, self.version.concurrency)
        return replace(whole, policies=whole.policies | found.policies) if whole.bounds else found

    def _prune(self) -> None:
        """The endpoint works by now, so a failure to tidy up is no failure to deploy."""
        try:
            with explained():
                for what in prune(self.account, self._name, model_data_of(self.version.model)):
                    console.print(f"Kept {what}")
            self._watching = False
        except DeployError as error:
            console.print(f"Earlier versions were not removed, and are billed as storage. {error}")

    def _report(self, outcome: Outcome) -> None:
        name, flags = self._name, self.account.flags
        said = "already serves this; nothing changed" if outcome == "unchanged" else "is in service"
        console.print(f"{name} {said}. It is billed until you run `sagegen delete {name} {flags}`.")
        present = read_endpoint(self.account, name)
        if present and (earlier := present.tags.get(naming.ADOPTED)):
            console.print("The way back to what it served before sagegen:")
            for command in self._way_back(earlier):
                console.print(f"  {command} {flags}")

    def _way_back(self, config: str) -> list[str]:
        back = f"aws sagemaker update-endpoint --endpoint-name {self._name} --endpoint-config-name {config}"
        fewest, most = self.options.instances
        if fewest < most and changes_instance_type(self.account, self.version, config):
            return [Autoscaling.of(self._name, self.version.config).deregistration, back]
        return [back]

    def _leftovers(self) -> str:
        left = ["No endpoint is running."]
        if self._billed:
            left = [f"The endpoint {self._name} is billed while it exists; any change to it goes on."]
        if self._watching:
            left.append(f"So are its alarms, {' and '.join(guardrails.names(self._name))}.")
        if self._is_rollback:
            again = f"sagegen rollback {self._name} --to {naming.version_id(self.version.name)}"
            return f"{' '.join(left)}\nTo carry on:\n  {again} {self.account.flags}"
        if not self.model:
            return f"{' '.join(left)}\nRunning this again carries on from here."
        return (
            f"{' '.join(left)} {self.model.stored()}\n"
            "Deploying again carries on from here. To remove all that sagegen has under this name:\n"
            f"  {self.model.delete_command}"
        )
