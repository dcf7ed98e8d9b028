"""Makes the calls that change an endpoint or its component, and waits for the result of each."""

from botocore.exceptions import ClientError

from sagegen_deploy.aws.client import Account, ApiCall, DeployError
from sagegen_deploy.aws.client.exceptions import code, is_changing, is_denied, is_duplicate, reword
from sagegen_deploy.aws.client.waiting import polling
from sagegen_deploy.aws.endpoint import autoscaling, guardrails, tagging
from sagegen_deploy.aws.endpoint.adapters import archives_of
from sagegen_deploy.aws.endpoint.autoscaling import Autoscaling
from sagegen_deploy.aws.endpoint.delete import delete_components, delete_endpoint
from sagegen_deploy.aws.endpoint.deployment_plan import DELETE_COMPONENT, DeploymentPlan
from sagegen_deploy.aws.endpoint.description import EndpointDescription, read_endpoint, wait_until_idle
from sagegen_deploy.aws.endpoint.spec import EndpointSpec
from sagegen_deploy.terminal import console

_CONFIG_VISIBLE_SECONDS = 30  # SageMaker's own reads of a new config are eventually consistent


class Launcher:
    """Carries out one deployment's changes. It remembers what they may have left behind."""

    def __init__(self, account: Account, spec: EndpointSpec) -> None:
        self.account = account
        self.spec = spec
        self.may_be_billed = False  # whether an endpoint may be running
        self.may_have_alarms = False  # whether the update's alarms may exist
        self.lost_adapters: dict[str, str] = {}  # the archives of those that went with a failed component
        self._name = spec.name
        self._version = spec.version

    def create_config_early(self, plan: DeploymentPlan) -> None:
        """Creates a config that allows no instances ahead of the upload, since some regions refuse it."""
        if self._version.variant.get("ManagedInstanceScaling", {}).get("MinInstanceCount") != 0:
            return
        try:
            self.account.create(*[call for call in plan.prepare if call.operation == "CreateEndpointConfig"])
        except ClientError as error:
            if code(error) != "ValidationException":
                raise
            raise DeployError(
                f"{reword(error)}\nNot every region scales a real-time endpoint to zero. If that is the "
                "cause, take --mode async, --min-instances 1 or another --region."
            ) from error

    def launch(self, plan: DeploymentPlan) -> None:
        """Creates the alarms, and makes the `launch` calls in turn until one leaves the endpoint amiss."""
        calls = plan.launch
        if not self._create_alarms(plan.alarms):
            calls = [guardrails.unguarded(call) for call in calls]
        autoscaling.apply(self.account, plan.unscale)
        self.may_be_billed = True
        for call in calls:
            if call.operation == "DeleteEndpoint":
                delete_endpoint(self.account, self._name)
                continue
            present = self.change(call)
            if present.status != "InService" or present.config != self._version.config_name:
                return

    def change(self, call: ApiCall) -> EndpointDescription:
        """Makes a call that changes the endpoint or its component, and waits for the result."""
        if call.operation == DELETE_COMPONENT:
            self._delete_component()
            return self.wait_until_idle()
        verb = "Creating" if call.operation.startswith("Create") else "Updating"
        config = call.params.get("EndpointConfigName")
        if config:
            subject = f"endpoint {self._name} with the config {config}"
        else:
            subject = f"inference component {self._name}"
        console.print(f"{verb} the {subject}, which takes some minutes.")
        self._call_until_accepted(call)
        return self.wait_until_idle()

    def resize(self, call: ApiCall) -> None:
        """Makes the call that sets a fixed number of instances. Raises DeployError unless they then run."""
        count = self.spec.instances.most
        console.print(f"Setting the number of instances of {self._name} to {count}.")
        self.wait_until_idle()
        self.account.make(call)
        present = self.wait_until_idle()
        if present.running != count:
            raise DeployError(
                f"{self._name} has {present.running} instances instead of {count}: {present.failure}"
            )

    def wait_until_idle(self) -> EndpointDescription:
        """Returns the endpoint once no change is under way. Raises DeployError if it is gone."""
        present = wait_until_idle(self.account, self._name)
        if present is None:
            self.may_be_billed = False
            raise DeployError(f"The endpoint {self._name} was deleted by someone else meanwhile.")
        return present

    def _create_alarms(self, alarms: list[ApiCall]) -> bool:
        """Creates the alarms that guard an update. Returns False if it must go on without them."""
        if not alarms:
            return True
        try:
            guardrails.remove_alarms(self.account, self._name)  # or one would keep its last state
            self.may_have_alarms = True
            for call in alarms:
                self.account.make(call)
            tagging.tag_alarms(self.account, guardrails.names(self._name), self.spec.tags)
        except ClientError as error:
            if not is_denied(error):
                raise
            self._give_up_alarms(error)
            return False
        return True

    def _give_up_alarms(self, error: ClientError) -> None:
        """Says that `error` leaves the update with no alarms, or raises it if the user asked for them."""
        if self.spec.rollout.alarms == "required":
            raise error
        console.print(f"This update has no alarms, so only a failed start or test undoes it. {reword(error)}")

    def _delete_component(self) -> None:
        """Deletes the endpoint's component, and notes the adapters that must go with it."""
        console.print(f"Deleting the inference component {self._name}, which cannot be updated.")
        self.lost_adapters |= archives_of(self.account, self._name)
        if self.lost_adapters:
            console.print("Its adapters will be added again. If this run ends before that:")
        for adapter, archive in self.lost_adapters.items():
            console.print(f"  sagegen adapter add {self._name} {adapter} {archive} {self.account.flags}")
        scaling = Autoscaling.of(self._name, self._version.config).read(self.account)
        if not scaling.foreign_rules(self.account):  # the autoscaler would race the deletion
            autoscaling.apply(self.account, scaling.calls_to(scaling.none()))
        delete_components(self.account, self._name)

    def _call_until_accepted(self, call: ApiCall) -> None:
        """Makes `call`, and makes it again after each refusal that waiting, or dropping its alarms, mends."""
        for waited in polling():
            try:
                self.account.make(call)
                return
            except ClientError as error:
                present = read_endpoint(self.account, self._name)
                if present and _was_accepted(call, error, present):
                    return
                if is_changing(error) or (present and present.busy):
                    self.wait_until_idle()  # the autoscaler got there first
                elif "Could not find endpoint configuration" in str(error):
                    if waited > _CONFIG_VISIBLE_SECONDS:
                        raise
                elif guardrails.is_guarded(call) and code(error) == "ValidationException":
                    self._give_up_alarms(error)
                    call = guardrails.unguarded(call)
                elif guardrails.step_of(call) and present and present.count < 2:  # too few to take steps
                    call = guardrails.all_at_once(call)
                else:
                    raise


def _was_accepted(call: ApiCall, error: ClientError, present: EndpointDescription) -> bool:
    """Whether `error` only means that boto3 sent `call` again, after losing the first answer."""
    config = call.params.get("EndpointConfigName")
    if config:
        return present.heading_for == config and not present.is_mixed
    return is_duplicate(error)
