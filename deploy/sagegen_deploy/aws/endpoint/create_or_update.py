"""Takes an endpoint to its blueprint and proves it, or takes it back to what last worked."""

import time
from dataclasses import replace
from typing import Literal, NoReturn

from botocore.exceptions import ClientError

from sagegen.errors import NotReadyError, OverloadedError
from sagegen.protocol import attributes
from sagegen_deploy.aws.client import naming
from sagegen_deploy.aws.client.account import Call, polling
from sagegen_deploy.aws.client.cloudwatch import Log
from sagegen_deploy.aws.client.exceptions import DeployError, explained, leaving
from sagegen_deploy.aws.endpoint import autoscaling as scaling
from sagegen_deploy.aws.endpoint import delete as removal
from sagegen_deploy.aws.endpoint import description as state
from sagegen_deploy.aws.endpoint import invoke as runtime
from sagegen_deploy.aws.endpoint.autoscaling import Scaling
from sagegen_deploy.aws.endpoint.deployment_plan import Steps, add_tags, update
from sagegen_deploy.aws.endpoint.description import BUSY, State
from sagegen_deploy.aws.endpoint.endpoint_config import Blueprint
from sagegen_deploy.terminal import console, harmless

Outcome = Literal["created", "updated", "unchanged"]

_TEST_BODY = {"inputs": "Hello", "parameters": {"max_new_tokens": 8}}
_CONFIG_VISIBLE_SECONDS = 30  # SageMaker's own reads of a new config are eventually consistent
_CLOCK_SLACK = 60


class Rollout:
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._release = blueprint.release
        self._account = blueprint.account
        self._name = blueprint.name
        self._config = blueprint.config_name
        self._billed = False  # whether an endpoint may be running
        self._began = time.time()

    def calls(self) -> list[Call]:
        """What `run` would call, apart from the upload, the waiting, the test request and the tidying."""
        return [*self._release.site.setup, *Steps.to(self._blueprint).calls]

    def run(self) -> Outcome:
        before = Steps.to(self._blueprint).present  # which also refuses what it can before the upload
        self._billed = before is not None
        with leaving(self._leftovers):
            self._release.publish()
            # An upload takes long enough for the autoscaler to start a change.
            if (now := state.read(self._account, self._name)) and now.status in BUSY:
                self._join(now)
            steps = Steps.to(self._blueprint)
            for call in steps.prepare:
                self._release.create(call)
            proven = steps.present is not None and steps.present.tags.get(naming.PROVEN) == self._config
            if steps.launch or not proven:
                self._prove(steps, self._launch(steps))
            if steps.rescale:
                self._settled()  # a busy endpoint cannot be registered
                scaling.apply(self._account, steps.rescale)
            for call in steps.resize:
                self._resize(call)
            self._prune()
            outcome: Outcome = "updated" if steps.calls or not proven else "unchanged"
            if before is None or before.status in ("Failed", "Creating", "Deleting"):
                outcome = "created"
            self._report(outcome)
        return outcome

    def _join(self, busy: State) -> None:
        """Takes up an interrupted run's change where it is, and waits for any other to end."""
        if busy.heading_for == self._config and busy.status != "Deleting":
            self._began = busy.endpoint["LastModifiedTime"].timestamp()
        else:
            state.settle(self._account, self._name)

    def _launch(self, steps: Steps) -> State:
        scaling.apply(self._account, steps.unscale)
        self._billed = True
        try:
            for call in steps.launch:
                self._start(call)
        except ClientError:
            self._billed = state.describe(self._account, "Endpoint", self._name) is not None
            self._restore(steps)
            raise
        present = self._settled()
        reason = present.endpoint.get("FailureReason", "SageMaker gave no reason.")
        if present.status != "InService":
            self._fail(steps, present, f"{self._name} did not start: {reason}")
        if present.config != self._config:
            self._fail(steps, present, f"The update of {self._name} failed and was rolled back: {reason}")
        return present

    def _start(self, call: Call) -> None:
        if call.operation == "DeleteEndpoint":
            removal.delete_endpoint(self._account, self._name)
            return
        config = call.params["EndpointConfigName"]
        verb = "Creating" if call.operation == "CreateEndpoint" else "Updating"
        console.print(f"{verb} the endpoint {self._name} with the config {config}, which takes some minutes.")
        for waited in polling():
            try:
                self._account.make(call)
                return
            except ClientError as error:
                present = state.read(self._account, self._name)
                if present and present.heading_for == config:
                    return  # boto3 sent it again after losing the answer
                if "in-progress endpoint" in str(error):  # the autoscaler got there first
                    self._settled()
                    continue
                unseen = "Could not find endpoint configuration" in str(error)
                if not unseen or waited > _CONFIG_VISIBLE_SECONDS:
                    raise

    def _resize(self, call: Call) -> None:
        count = self._blueprint.options.instances[1]
        console.print(f"Setting the number of instances of {self._name} to {count}.")
        self._settled()
        self._account.make(call)
        present = self._settled()
        if (reached := present.variant.get("CurrentInstanceCount", 0)) != count:
            reason = present.endpoint.get("FailureReason", "SageMaker gave no reason.")
            raise DeployError(f"{self._name} has {reached} instances instead of {count}: {reason}")

    def _settled(self) -> State:
        if present := state.settle(self._account, self._name):
            return present
        self._billed = False
        raise DeployError(f"The endpoint {self._name} was deleted by someone else meanwhile.")

    def _prove(self, steps: Steps, present: State) -> None:
        """A model server says that it is healthy even when the model did not load."""
        options = self._blueprint.options
        try:
            answer = self._test(_TEST_BODY if options.test_body is None else options.test_body)
        except runtime.ANSWER_ERRORS as error:
            reason = f"{self._name} started, but its test request failed: {error}"
            if options.code and options.test_body is None:
                reason += "\nIf your code takes another kind of body, give one with --test-body."
            self._fail(steps, present, reason)
        text = answer.body.decode(errors="replace").strip()
        console.print(f"A test request was answered: {harmless(text[:200])}")
        if answer.attributes.startswith(attributes.ANSWER):
            console.print(f"Served by: {harmless(answer.attributes.removeprefix(attributes.ANSWER))}")
        else:
            console.print(
                "This answer cannot say which device and kernels gave it. sagegen's engine logs them as it "
                f"starts: `sagegen logs {self._name} --lines 1000 {self._account.flags}`."
            )
        self._account.make(add_tags(present, {naming.PROVEN: self._config}))

    def _test(self, body: object) -> runtime.Answer:
        """An endpoint that is busy, or whose workers are still loading a large model, gets more time."""
        queue = self._blueprint.config.params.get("AsyncInferenceConfig")
        patience = self._blueprint.start_seconds
        with console.status("Sending a test request"):
            for waited in polling():
                try:
                    answer = runtime.send(
                        self._account, self._name, body, queue, patience, CustomAttributes=attributes.QUESTION
                    )
                    break
                except (NotReadyError, OverloadedError):
                    if waited > patience:
                        raise
        return answer

    def _fail(self, steps: Steps, present: State, reason: str) -> NoReturn:
        report = f"{reason}\n{Log.of_endpoint(self._account, self._name).ending(self._began - _CLOCK_SLACK)}"
        with leaving(lambda: report):  # so that a failure to undo does not hide the first one
            undone = self._undo(steps, present)
        raise DeployError(f"{report}\n{undone}")

    def _undo(self, steps: Steps, present: State) -> str:
        back = present.tags.get(naming.PROVEN)
        if present.status == "Failed" or back is None:
            removal.delete_endpoint(self._account, self._name)
            self._billed = False
            return "The endpoint has been deleted."
        if present.config == self._config != back:
            self._start(update(self._blueprint, present, back))
            present = self._settled()
        self._restore(steps)
        if present.config == self._config:
            return f"It could not be taken back to the config {back}."
        return f"It is {present.status} on its earlier config, {present.config}."

    def _restore(self, steps: Steps) -> None:
        """Gives an endpoint whose update failed its scaling and its tags back."""
        present = state.read(self._account, self._name)
        if present is None or steps.present is None or steps.present.status == "Failed":
            return
        left = steps.scaling.none() if steps.unscale else steps.scaling
        scaling.apply(self._account, left.calls_to(self._earlier_scaling(steps.present, steps.scaling)))
        bounds = steps.present.tags.get(naming.INSTANCES)
        if not present.ours:
            removal.disown(self._account, present)
        elif bounds and bounds != present.tags.get(naming.INSTANCES):
            self._account.make(add_tags(present, {naming.INSTANCES: bounds}))

    def _earlier_scaling(self, before: State, found: Scaling) -> Scaling:
        """`found`, and whatever of it an interrupted run had already taken away."""
        if not before.ours or not before.intended_bounds:
            return found
        whole = self._blueprint.scaling(found, found.bounds or before.intended_bounds)
        return replace(whole, policies=whole.policies | found.policies) if whole.bounds else found

    def _prune(self) -> None:
        """The endpoint works by now, so a failure to tidy up is no failure to deploy."""
        bucket = self._release.site.bucket
        try:
            with explained():
                for what in removal.prune(self._account, self._name, bucket, serving=self._config).kept:
                    console.print(f"Kept {what}")
        except DeployError as error:
            console.print(f"Earlier versions were not removed, and are billed as storage. {error}")

    def _report(self, outcome: Outcome) -> None:
        name, flags = self._name, self._account.flags
        said = "already serves this; nothing changed" if outcome == "unchanged" else "is in service"
        console.print(f"{name} {said}. It is billed until you run `sagegen delete {name} {flags}`.")
        present = state.read(self._account, name)
        if present and (earlier := present.tags.get(naming.ADOPTED)):
            console.print("The way back to what it served before sagegen:")
            for command in self._way_back(earlier):
                console.print(f"  {command} {flags}")

    def _way_back(self, config: str) -> list[str]:
        back = f"aws sagemaker update-endpoint --endpoint-name {self._name} --endpoint-config-name {config}"
        fewest, most = self._blueprint.options.instances
        hardware = self._release.placement.instance_type
        # SageMaker refuses to change the instance type of a scalable target.
        if fewest < most and state.instance_type_of(self._account, config) != hardware:
            return [scaling.deregistration(self._name, self._blueprint.variant), back]
        return [back]

    def _leftovers(self) -> str:
        endpoint = "No endpoint is running."
        if self._billed:
            endpoint = f"The endpoint {self._name} is billed while it exists; any change to it goes on."
        return (
            f"{endpoint} {self._release.stored()}\n"
            "Deploying again carries on from here. To remove all that sagegen has under this name:\n"
            f"  {self._release.delete_command}"
        )
