"""The SageMaker model of an endpoint or a batch job, which joins a bundle to an image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from sagegen.settings.task import HF_TASK, check_task
from sagegen_deploy import container
from sagegen_deploy.aws.arguments import TENSOR_PARALLEL, AnyOptions, BatchOptions, EndpointOptions
from sagegen_deploy.aws.client import Account, ApiCall, DeployError, Json, naming
from sagegen_deploy.aws.client.pricing import PriceList
from sagegen_deploy.aws.model import chosen, environment, images, vllm
from sagegen_deploy.aws.model.contents import Contents
from sagegen_deploy.aws.model.ecr import OwnImage
from sagegen_deploy.aws.model.model_data import ModelData, location_of
from sagegen_deploy.aws.model.role_and_bucket import RoleAndBucket
from sagegen_deploy.aws.sizing import instances
from sagegen_deploy.aws.sizing.disk import check_disk
from sagegen_deploy.aws.sizing.footprint import Footprint
from sagegen_deploy.aws.sizing.preview import preview
from sagegen_deploy.aws.sizing.sizer import Sizing, size, unsized
from sagegen_deploy.bundle import Bundle, local_model, local_settings, plan, with_pins, with_wheels
from sagegen_deploy.bundle.manifest import Deployed
from sagegen_deploy.bundle.requirements import check_loadable, misfit
from sagegen_deploy.bundle.sharing import holds_a_copy_a_worker
from sagegen_deploy.terminal import console


def check_hardware(account: Account, options: AnyOptions) -> None:
    """What can be refused without the model's files."""
    names, on_vllm = options.instance_types, options.engine == "vllm"
    # vLLM has kernels for newer GPUs than sagegen has figures for.
    any_image = bool(options.image_uri) or (
        on_vllm and all(name.startswith(("ml.g", "ml.p")) for name in names)
    )
    instances.check_instance_types(names, batch=options.mode == "batch", any_image=any_image)
    for name in (
        name for name in names if on_vllm and not (options.tensor_parallel or instances.lookup(name))
    ):
        raise DeployError(f"sagegen does not know how many GPUs {name} has. Give --env {TENSOR_PARALLEL}=N.")
    if isinstance(options, EndpointOptions) and options.ami_version:
        images.check_ami(options.ami_version)
    if not options.image_uri and not options.streaming:  # some regions lack them
        images.stock_image(account.region, gpu=False)


def package(
    options: AnyOptions, choices: Sequence[str], task: str | None = None, deployed: Deployed | None = None
) -> tuple[Bundle, Sizing]:
    """The bundle, and the hardware for it. `choices` are the instance types to choose from.

    `task` is that of the running endpoint.
    """
    if early := preview(options):
        if options.engine == "vllm":
            vllm.check(early)
        check_disk(options.mode, size(options, early, choices), early.stored_bytes)
    model = local_model(options.model, options.region, options.profile)
    settings = local_settings(model, options.settings, options.region, options.profile)
    server = not options.image_uri or options.server == "sagegen"
    stock = not options.image_uri and options.engine != "vllm"
    bundle = plan(
        model,
        overrides=settings,
        code=options.code,
        pinned=False,
        server=server,
        stock=stock,
        deployed=deployed,
    )
    bundle = _with_task(bundle, options, task)
    if options.engine == "vllm":
        bundle = vllm.without_code(bundle)
        return bundle, size(options, vllm.footprint(options, bundle), choices)
    if bundle.source.settings.task and not bundle.scripts.own_model:
        check_task(bundle.source.settings.task, seq2seq=Footprint.of(bundle.source).model.seq2seq)
    sizing = unsized(options, bundle.size) if bundle.source.problem else _size(options, bundle, choices)
    if stock and not bundle.scripts.own_model:
        for instance in filter(None, map(instances.lookup, sizing.instance_types)):
            if (there := Footprint.of(bundle.source).plan(instance)).spread:
                check_loadable(there, bundle.pins)
    image = container.image(sizing.gpu) if options.streaming else bundle.stock_image
    if not options.image_uri and (problem := misfit(bundle.pins, image)):
        raise DeployError(problem)
    if not options.image_uri:  # whose Python and packages are unknown
        bundle = with_pins(bundle, image)
    # An isolated container cannot install what its image lacks.
    if options.vendor or (options.network_isolation and not options.image_uri):
        bundle = with_wheels(bundle, image)
    return bundle, sizing


def _with_task(bundle: Bundle, options: AnyOptions, running: str | None) -> Bundle:
    """`bundle` with the task that its container will have. The running one stays unless another is named."""
    source, variable = bundle.source, options.env.get(HF_TASK)
    task = (variable or "").strip() or source.chosen.get("task", running if variable is None else None)
    settings = source.settings.model_copy(update={"task": task or None})
    return replace(bundle, source=replace(source, settings=settings))


def _size(options: AnyOptions, bundle: Bundle, choices: Sequence[str]) -> Sizing:
    """Which server runs depends on the hardware, and the toolkit's workers then need room on it."""
    copies = not options.streaming and holds_a_copy_a_worker(bundle)  # sagegen's image is one process
    sized, footprint = partial(size, options, own_model=copies), Footprint.of(bundle.source)
    first = sized(footprint, choices)
    if room := environment.room_for_adapters(options, footprint.settings, first):
        footprint = replace(
            footprint, settings=footprint.settings.model_copy(update={"adapter_memory": room})
        )
    return sized(footprint, choices, toolkit=environment.server_of(options, bundle, first) == "toolkit")


@dataclass(frozen=True)
class DeployedModel:
    """The model that a deployment with no MODEL builds on."""

    bundle: str  # its URI
    image: str
    variables: dict[str, str]
    contents: Contents
    keeps_bundle: bool  # no flag changes it, so it serves on as it is, with the code of its own release
    chosen: frozenset[str]  # see `chosen`; with this deployment's changes

    @property
    def fate(self) -> Deployed:
        return "kept" if self.keeps_bundle else "changed"


class SageMakerModel:
    def __init__(
        self,
        account: Account,
        access: RoleAndBucket,
        options: AnyOptions,
        prices: PriceList,
        task: str | None = None,
        deployed: DeployedModel | None = None,
    ) -> None:
        """Packages and sizes the model. Nothing on AWS changes before `upload`."""
        self.account, self.access, self.options, self._prices = account, access, options, prices
        choices = instances.choices(account.region, prices.prices, batch=options.mode == "batch")
        self.bundle, self.sizing = package(options, choices, task, deployed.fate if deployed else None)
        self._disk_warning = check_disk(options.mode, self.sizing, self.bundle.size)
        # The name that it is made for, which `sagegen delete` takes.
        if isinstance(options, BatchOptions):
            self.owner = naming.batch_name(self.bundle.digest(), options.output)
        else:
            self.owner = options.name
        self.tags = options.tags | {naming.OWNER: self.owner}
        self.data = ModelData(account, access.bucket, self.owner, self.bundle, options)
        self._deployed = deployed
        self._kept = deployed if deployed and deployed.keeps_bundle else None
        self.own_image = None
        if options.streaming and not self._kept:
            self.own_image = OwnImage(account, access.role.split(":")[4], self.owner, gpu=self.sizing.gpu)

    @property
    def name(self) -> str:
        return str(self.create_call.params["ModelName"])

    @property
    def uri(self) -> str:
        """Where its bundle is, or will be."""
        return self._kept.bundle if self._kept else self.data.uri

    @property
    def uploads(self) -> bool:
        return self._kept is None

    @property
    def chosen(self) -> frozenset[str]:
        """The user's choices that leave no trace in the bundle or the variables."""
        if self._deployed:
            return self._deployed.chosen
        return chosen.of(self.options, self.bundle.source)

    @cached_property
    def contents(self) -> Contents:
        if self._kept:
            return self._kept.contents
        contents = Contents.of(self.bundle)
        if self._deployed:
            return replace(contents, model=self._deployed.contents.model)
        return contents

    @property
    def image(self) -> str:
        if self._kept and self.options.streaming:
            return self._kept.image
        if self.own_image:
            return self.own_image.uri
        if self.options.engine == "vllm":
            return self.options.image_uri or images.vllm_image(self.account.region)
        return self.options.image_uri or images.stock_image(
            self.account.region, gpu=self.sizing.gpu, image=self.bundle.stock_image
        )

    @property
    def concurrency(self) -> int:
        """How many requests an instance takes at once. A real-time endpoint scales by it."""
        options, bundle = self.options, self.bundle
        most = bundle.source.settings.max_batch_size
        if options.engine != "vllm":
            most = environment.concurrency(options, bundle, self.sizing)
        # A queue's requests may be short, and those that do not fit lose nothing by waiting in the engine.
        return most if options.mode in ("async", "batch") else min(most, self.sizing.requests or most)

    @cached_property
    def create_call(self) -> ApiCall:
        options = self.options
        if isinstance(options, EndpointOptions) and options.engine == "vllm":
            variables = vllm.environment(options, self.bundle, self.sizing)
        else:
            knows_name = not self._kept or environment.ENDPOINT_NAME in self._kept.variables
            variables = environment.environment(
                options, self.bundle, self.sizing, knows_endpoint_name=knows_name
            )
        params: Json = {
            "ExecutionRoleArn": self.access.role,
            "PrimaryContainer": {"Image": self.image, **location_of(self.uri), "Environment": variables},
        }
        if options.subnets:
            params["VpcConfig"] = {
                "Subnets": sorted(options.subnets),
                "SecurityGroupIds": sorted(options.security_groups),
            }
        if options.network_isolation:
            params["EnableNetworkIsolation"] = True
        return self.creation("Model", params, {naming.VENDORED: "true"} if options.vendor else {})

    def creation(self, kind: str, params: Json, tags: dict[str, str]) -> ApiCall:
        """The call that creates a Model or an EndpointConfig, named for its content and tagged."""
        named = {f"{kind}Name": naming.versioned(self.owner, params), **params}
        return ApiCall("sagemaker", f"Create{kind}", named | {"Tags": naming.tag_list(self.tags | tags)})

    def if_missing(self, creation: ApiCall) -> list[ApiCall]:
        """`creation`, unless an earlier run has made it."""
        kind = creation.operation.removeprefix("Create")
        made = not self.access.offline and self.account.describe(kind, creation.params[f"{kind}Name"])
        return [] if made else [creation]

    def announce(self) -> None:
        options, bundle, sizing = self.options, self.bundle, self.sizing
        lines = [sizing.reason, *sizing.warnings, self._disk_warning]
        if options.engine != "vllm":
            lines.append(environment.server_note(options, bundle, sizing))
            lines.append(environment.timeout_warning(options, bundle.source.settings))
        if sizing.memory:
            lines.append(self._prices.of_serverless(sizing.memory))
        else:
            counts = (options.instances,) * 2 if isinstance(options, BatchOptions) else options.instances
            lines.append(self._prices.of_instances(sizing.instance_types, *counts))
        for line in filter(None, lines):
            console.print(line)

    def upload(self) -> None:
        for call in self.access.setup:
            self.account.make(call)
        if self.own_image:
            self.own_image.publish()
        if self.uploads:
            self.data.upload()

    def stored(self) -> str:
        """What `upload` may have left."""
        places = f"s3://{self.access.bucket}/{naming.bundles_prefix(self.owner)}"
        if self.own_image:
            places += f" and {self.own_image.uri}"
        return f"What was uploaded is in {places}, which is billed as storage."

    @property
    def delete_command(self) -> str:
        return f"sagegen delete {self.owner} --bucket {self.access.bucket} {self.account.flags}"
