"""How a caller asks what runs the model: in the one header that SageMaker passes on in both directions."""

from sagegen.types import ModelInfo

HEADER = "x-amzn-sagemaker-custom-attributes"
QUESTION = "sagegen=info"
ANSWER = "sagegen: "  # tells ours from a value that a script sets
_LONGEST = 1024  # SageMaker's limit, of visible ASCII


def answer(info: ModelInfo | None) -> str:
    """`info` is None for a script with a model of its own."""
    if info is None:
        return f"{ANSWER}the script's own model, on a device that sagegen neither chooses nor checks"
    facts = f"{ANSWER}device {info.device}, precision {info.precision}, runner {info.runner}"
    words = "; ".join((facts, *info.notes)).split()  # a note may quote any error
    text = "".join(each if " " <= each <= "~" else "?" for each in " ".join(words))
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 3]}..."
