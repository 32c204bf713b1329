"""The errors that korch raises on purpose."""


class KorchError(Exception):
    """A fault that the user can act on. Its message is a few lines that name the cause."""


class Unsupported(Exception):
    """A rule or a generator does not cover this case. The caller goes on without it."""
