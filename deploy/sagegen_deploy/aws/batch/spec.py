"""A batch job with everything about it decided, and how the options come to one."""

from dataclasses import dataclass, replace

from sagegen.hooks.user_code import find_code
from sagegen_deploy.aws.arguments import BatchOptions
from sagegen_deploy.aws.batch.transform_input import TransformInput
from sagegen_deploy.aws.choices import JobChoices
from sagegen_deploy.aws.client import Account, DeployError
from sagegen_deploy.aws.decide_model import checked_container, decide_model, print_notices
from sagegen_deploy.aws.model.role_and_bucket import RoleAndBucket, needs_no_lookup
from sagegen_deploy.aws.model_spec import ModelSpec
from sagegen_deploy.tables.chat_choice import Sending, asked_sending, default_sending, takes_chats


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    model: ModelSpec
    instances: int
    input: str  # the S3 prefix that SageMaker reads
    files: TransformInput  # what is under it
    output: str  # the S3 prefix that SageMaker writes


def decide_files_job(account: Account, options: BatchOptions, *, dry_run: bool) -> JobSpec:
    """Decides a job over files in S3 that SageMaker splits by itself."""
    choices = JobChoices.of(options, options.instances, options.output)
    container = checked_container(choices, account.region)
    place = RoleAndBucket.find(account, options, offline=dry_run and needs_no_lookup(options))
    files = TransformInput.guess(options) if place.offline else TransformInput.find(account, options)
    if files.count and files.count < options.instances:
        raise DeployError(
            f"SageMaker gives each instance whole files, and --input has {files.count} for "
            f"--instances {options.instances}. Split the input into more files, or use fewer instances."
        )
    model = decide_model(account, choices, container, place)
    print_notices(model)
    if choose_sending(options, model) is not Sending.RAW:
        files = replace(files, content_type=f"{files.content_type}; chat=true")
    return JobSpec(
        model=model, instances=options.instances, input=options.input, files=files, output=options.output
    )


def decide_table_model(account: Account, choices: JobChoices, *, dry_run: bool) -> ModelSpec:
    """Decides the model of a job over one table. Where the rows go in S3 follows from the model's name."""
    container = checked_container(choices, account.region)
    offline = dry_run and needs_no_lookup(choices.options)
    place = RoleAndBucket.find(account, choices.options, offline=offline)
    model = decide_model(account, choices, container, place)
    print_notices(model)
    return model


def choose_sending(options: BatchOptions, model: ModelSpec) -> Sending:
    """Returns how the model is to get plain prompts: as they are, or through its chat template."""
    asked = asked_sending(options.chat, options.settings)
    if asked:
        return asked
    source = model.bundle.source
    return default_sending(takes_chats(source, find_code(source, options.code)))
