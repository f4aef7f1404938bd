"""The error that every layer raises for work that a back end cannot do."""


class BackendUnsupported(NotImplementedError):
    """The request is well formed, but this back end cannot run it. The message says why, and what to do."""
