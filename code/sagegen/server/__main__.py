"""`python -m sagegen.server`: the container's entry point."""

import argparse
import os
import sys
from pathlib import Path

from sagegen.errors import SagegenError
from sagegen.server.running import serve


def main() -> None:
    """Reads the command line and serves the model. A SagegenError ends the process with its message."""
    parser = argparse.ArgumentParser(prog="python -m sagegen.server", description="Serve a model over HTTP.")
    parser.add_argument(
        "command", nargs="?", choices=["serve"], help="what SageMaker passes; changes nothing"
    )
    parser.add_argument("--model", default="/opt/ml/model", help="a folder, an archive or a Hub id")
    parser.add_argument("--code", type=Path, help="a folder with your own inference.py or handler.py")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=os.environ.get("SAGEMAKER_BIND_TO_PORT") or 8080)
    parser.add_argument(
        "--stock-image", action="store_true", help="treat a script as the Hugging Face toolkit does"
    )
    arguments = parser.parse_args()
    try:
        serve(
            arguments.model,
            code=arguments.code,
            host=arguments.host,
            port=arguments.port,
            stock_image=arguments.stock_image,
        )
    except SagegenError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
