"""What the stand-in raises."""


class CompileError(RuntimeError):
    """Metal's compiler would refuse the shader."""


class KernelError(RuntimeError):
    """The launch breaks one of Metal's limits, or the kernel does something undefined."""
