"""The two errors that are about the machine rather than about the input."""


class BackendUnavailableError(RuntimeError):
    """The backend that was asked for cannot run on this machine. The message says what to install."""


class UnsupportedError(NotImplementedError):
    """The call is valid, but this backend cannot serve it. The message says what would work."""
