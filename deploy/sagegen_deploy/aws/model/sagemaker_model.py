"""What endpoints and batch jobs share: a bundle, an image, and the SageMaker model that joins them."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from botocore.exceptions import ClientError

from sagegen_deploy import container
from sagegen_deploy.aws.arguments import Options
from sagegen_deploy.aws.client import naming
from sagegen_deploy.aws.client.account import Account, Call, Json
from sagegen_deploy.aws.endpoint.description import describe
from sagegen_deploy.aws.model import images
from sagegen_deploy.aws.model.ecr import OwnImage
from sagegen_deploy.aws.model.environment import Serving, environment, timeout_warning
from sagegen_deploy.aws.model.model_data import Artifact
from sagegen_deploy.aws.model.role_and_bucket import Site
from sagegen_deploy.aws.sizing.footprint import Footprint
from sagegen_deploy.aws.sizing.instances import check_instance_type, has_gpu
from sagegen_deploy.aws.sizing.preview import preview
from sagegen_deploy.aws.sizing.sizer import Placement, Sizer
from sagegen_deploy.bundle import Bundle, local_model, plan, with_wheels
from sagegen_deploy.bundle.requirements import STOCK_IMAGE
from sagegen_deploy.terminal import console


def check_hardware(account: Account, options: Options, *, batch: bool, own_image: bool = False) -> None:
    """What can be refused without the model's files."""
    if options.instance_type:
        check_instance_type(options.instance_type, batch=batch, any_image=bool(options.image_uri))
    if not options.image_uri and not own_image:
        images.check_region(account.region)


def package(
    options: Options, place: Callable[[Sizer], Placement], *, own_image: bool = False, batch: bool = False
) -> tuple[Bundle, Placement]:
    """The bundle, and where `place` puts it."""
    if early := preview(options):
        place(Sizer(early, own_model=False, batch=batch))
    model = local_model(options.model, options.region, options.profile)
    bundle = plan(model, overrides=options.settings, code=options.code)
    # sagegen's own server is one process, whatever it loads.
    copies = not own_image and holds_a_copy_a_worker(bundle)
    placement = place(Sizer(Footprint.of(bundle.source), own_model=copies, batch=batch))
    # An isolated container cannot install what its image lacks.
    if options.vendor or (options.network_isolation and not options.image_uri):
        bundle = with_wheels(bundle, container.image(_on_gpu(placement)) if own_image else STOCK_IMAGE)
    return bundle, placement


def _on_gpu(placement: Placement) -> bool:
    return placement.instance_type is not None and has_gpu(placement.instance_type)


def holds_a_copy_a_worker(bundle: Bundle) -> bool:
    return not bundle.source.settings.shared_engine or _loads_own_model(bundle)


def _loads_own_model(bundle: Bundle) -> bool:
    """Whether the bundle's script has a model_fn that does not get its model from sagegen."""
    entry = next(entry for entry in bundle.entries if entry.name == "code/inference.py")
    nodes = list(ast.walk(ast.parse(entry.read())))
    ours = {"sagegen"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "sagegen":
            ours.update(alias.asname or alias.name for alias in node.names)
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and node.name == "model_fn":
            calls = (ast.unparse(inner.func) for inner in ast.walk(node) if isinstance(inner, ast.Call))
            return not any(
                called.partition(".")[0] in ours and not called.endswith("Error") for called in calls
            )
    bound = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    bound |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return "model_fn" in bound - ours


@dataclass(frozen=True)
class Release:
    site: Site
    options: Options
    name: str
    bundle: Bundle
    placement: Placement
    serving: Serving
    uncompressed: bool = False
    streaming: bool = False

    @property
    def gpu(self) -> bool:
        return _on_gpu(self.placement)

    @property
    def tags(self) -> dict[str, str]:
        return self.options.tags | {naming.OWNER: self.name}

    @cached_property
    def artifact(self) -> Artifact:
        site = self.site
        return Artifact(
            site.account, site.bucket, self.name, self.bundle, self.uncompressed, self.options.kms_key
        )

    @cached_property
    def own_image(self) -> OwnImage | None:
        return OwnImage(self.site, self.name, self.gpu) if self.streaming else None

    @property
    def image(self) -> str:
        if self.own_image:
            return self.own_image.uri
        return self.options.image_uri or images.stock_image(self.site.account.region, gpu=self.gpu)

    @cached_property
    def model(self) -> Call:
        options = self.options
        variables = environment(self.serving, self.bundle.source.settings, options.env, gpu=self.gpu)
        params: Json = {
            "ExecutionRoleArn": self.site.role,
            "PrimaryContainer": {"Image": self.image, **self.artifact.location(), "Environment": variables},
        }
        if options.subnets:
            params["VpcConfig"] = {
                "Subnets": sorted(options.subnets),
                "SecurityGroupIds": sorted(options.security_groups),
            }
        if options.network_isolation:
            params["EnableNetworkIsolation"] = True
        return self.creation("Model", params, {naming.VENDORED: "true"} if options.vendor else {})

    @property
    def model_name(self) -> str:
        return str(self.model.params["ModelName"])

    def creation(self, kind: str, params: Json, tags: dict[str, str]) -> Call:
        """The call that creates a Model or an EndpointConfig, named for its content and tagged."""
        named = {
            f"{kind}Name": naming.versioned(self.name, params),
            **params,
            "Tags": naming.tag_list(self.tags | tags),
        }
        return Call("sagemaker", f"Create{kind}", named)

    def lacking(self, *creations: Call) -> list[Call]:
        """Those of `creations` that an earlier run has not made."""
        if self.site.offline:
            return list(creations)
        kinds = [call.operation.removeprefix("Create") for call in creations]
        return [
            call
            for call, kind in zip(creations, kinds, strict=True)
            if not describe(self.site.account, kind, call.params[f"{kind}Name"])
        ]

    def announce(self) -> None:
        console.print(self.placement.reason)
        if warning := timeout_warning(self.serving, self.bundle.source.settings):
            console.print(warning)

    def publish(self) -> None:
        for call in self.site.setup:
            self.site.account.make(call)
        if self.own_image:
            self.own_image.publish()
        self.artifact.upload()

    def create(self, call: Call) -> None:
        """A create whose answer was lost is sent again by boto3, and then finds its own work."""
        try:
            self.site.account.make(call)
        except ClientError as error:
            if "already exist" not in str(error) and "must be unique" not in str(error):
                raise

    def stored(self) -> str:
        """What `publish` may have left, and how to remove it."""
        places = f"s3://{self.site.bucket}/{naming.bundles_prefix(self.name)}"
        if self.own_image:
            places += f" and {self.own_image.uri}"
        return f"What was uploaded is in {places}, which is billed as storage."

    @property
    def delete_command(self) -> str:
        return f"sagegen delete {self.name} --bucket {self.site.bucket} {self.site.account.flags}"
