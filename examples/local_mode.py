"""Runs a model's bundle in sagegen's container, through the SageMaker SDK's local mode.

    python examples/local_mode.py google/flan-t5-base [--preset NAME] [--set KEY=VALUE] [--gpu]

It needs Docker with Compose and version 2 of the SDK, but no AWS account.
"""

import argparse
import contextlib
import json
import os
import shlex
import socket
import sys
import tempfile
from pathlib import Path

import boto3

from sagegen.errors import SagegenError
from sagegen_deploy import container
from sagegen_deploy.bundle import archive, plan
from sagegen_deploy.cli.options import overrides

ROLE = "arn:aws:iam::000000000000:role/unused"  # the SDK wants one, and local mode never looks at it
NO_TELEMETRY = {"SchemaVersion": "1.0", "SageMaker": {"PythonSDK": {"Modules": {"TelemetryOptOut": True}}}}


def predict_in_container(image, bundle_folder, body, *, port, gpu):
    from sagemaker import Model, Predictor
    from sagemaker.deserializers import JSONDeserializer
    from sagemaker.local import LocalSession
    from sagemaker.serializers import JSONSerializer

    # The SDK hands its session's keys to the container, so it gets some that open nothing.
    keys = boto3.Session(aws_access_key_id="local", aws_secret_access_key="local", region_name="us-east-1")
    session = LocalSession(keys, sagemaker_config=NO_TELEMETRY)
    session.config = {"local": {"local_code": True, "serving_port": port}}
    model = Model(image, f"file://{bundle_folder}", ROLE, Predictor, sagemaker_session=session)
    try:
        predictor = model.deploy(
            1,
            "local_gpu" if gpu else "local",
            endpoint_name="sagegen",
            serializer=JSONSerializer(),
            deserializer=JSONDeserializer(),
        )
        return predictor.predict(body)
    except (
        ImportError,
        RuntimeError,
    ) as error:  # how the SDK says that Compose is missing, or the start failed
        sys.exit(f"Local mode failed: {error}")
    finally:
        session.delete_endpoint("sagegen")


def require_free(port):
    """The SDK would take whatever answers there for the container."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        sys.exit(f"Port {port} cannot be used: {os.strerror(error.errno)}. Choose another with --port.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a Hub id, a folder or an archive")
    parser.add_argument("--prompt", default="Translate to German: The house is wonderful.")
    parser.add_argument("--preset")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    parser.add_argument("--adapter", action="append", metavar="NAME=PATH")
    parser.add_argument("--code", type=Path, metavar="DIR")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--gpu", action="store_true", help="build and run the CUDA image")
    given = parser.parse_args()

    if problem := container.docker_problem():
        sys.exit(
            f"Local mode needs Docker, and {problem}. The same server runs without a container:\n\n"
            f"    sagegen serve {shlex.quote(given.model)}\n"
        )
    require_free(given.port)
    bundle = plan(given.model, overrides=overrides(given.preset, given.set, given.adapter), code=given.code)
    image = f"sagegen:{container.context_digest(given.gpu)[:12]}"
    container.build(image, gpu=given.gpu)
    # Docker Desktop mounts folders under the home folder, but not always the system's temporary one.
    with tempfile.TemporaryDirectory(dir=".", prefix=".local-mode-") as folder:
        folder = Path(folder).absolute() / "model"
        archive.write_folder(bundle, folder)
        with contextlib.redirect_stdout(sys.stderr):  # the SDK prints the container's log
            body = {"inputs": given.prompt}
            result = predict_in_container(image, folder, body, port=given.port, gpu=given.gpu)
    print(json.dumps(result))
    if isinstance(result, dict) and "error" in result:  # local mode's Predictor ignores the status
        sys.exit(1)


if __name__ == "__main__":
    try:
        main()
    except SagegenError as error:
        sys.exit(f"Error: {error}")
