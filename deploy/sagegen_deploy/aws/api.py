"""The Python forms of `sagegen deploy` and `sagegen transform`."""

from pathlib import Path
from typing import Any

from sagegen.settings import Settings
from sagegen_deploy.aws.batch.table_job import batch_job
from sagegen_deploy.aws.batch.transform_job import BatchResult
from sagegen_deploy.aws.client import DeployError, explained
from sagegen_deploy.aws.endpoint.create_or_update import Deployment
from sagegen_deploy.aws.predictor import Endpoint, handle_for
from sagegen_deploy.aws.saved_options import with_saved_options

__all__ = ["BatchResult", "DeployError", "Endpoint", "deploy", "transform"]


def deploy(model: str | Path | None = None, name: str | None = None, **options: Any) -> Endpoint:
    """Creates or updates the endpoint `name`, and returns once it has answered a request.

    `options` are the command's flags with underscores (`instance_type="ml.g5.xlarge"`, `max_instances=4`,
    `tags={...}`), and settings as `sagegen.load` takes them (`preset="instruct"`). Raises DeployError, which
    says what is left and how to remove it.

    Options that are not given come from [deploy] in the sagegen.toml of a `model` that is a folder.

    With no `model`, only what the options name changes. With one, an update that would remove an adapter, a
    setting or the like is refused, unless `allow_removal` is true.
    """
    given = with_saved_options({"model": model, "name": name, **_with_settings(options)})
    with explained():
        deployment = Deployment.new(given)
        deployment.run()
    return handle_for(deployment)


def transform(model: str | Path, input: str | Path, output: str | Path, **options: Any) -> BatchResult:
    """Runs `model` over one table, or the files under an S3 prefix, and waits for the results in `output`."""
    given = {"model": model, "input": input, "output": output, **_with_settings(options)}
    with explained(), batch_job(given) as job:
        return job.run()


def _with_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Returns `options` with the keywords that name a setting moved into their `settings`."""
    settings = {key: value for key, value in options.items() if key in Settings.model_fields}
    rest = {key: value for key, value in options.items() if key not in settings}
    return rest | {"settings": rest.get("settings", {}) | settings}
