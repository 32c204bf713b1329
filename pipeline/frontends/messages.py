"""Other libraries' errors, cut down to what a user needs."""

MAX_MESSAGE_LENGTH = 300


def brief(error: Exception) -> str:
    """The first line, less the assertion that ONNX's tools put ahead of it."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0].rpartition("` failed: ")[2][:MAX_MESSAGE_LENGTH]
