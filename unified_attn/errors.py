"""The errors that are about the machine or about our limits, rather than about a mistake in the input."""


class BackendUnavailableError(RuntimeError):
    """The backend that was asked for cannot run on this machine. The message says what to install."""


class UnsupportedError(NotImplementedError):
    """The call is valid, but this backend cannot serve it. The message says what would work."""


class UnsupportedArgumentError(UnsupportedError, TypeError):
    """An argument that the array library's own ops take and ours do not, such as a nested tensor."""
