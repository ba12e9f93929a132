"""The exceptions that opspec raises."""


class Error(Exception):
    """The base of every opspec error."""


class SpecError(Error):
    """An op's declaration is faulty."""


class ArgumentError(Error, ValueError, TypeError):
    """A call does not fit the op's declaration. Nothing was launched or written."""


class CompileError(Error):
    """A template could not be turned into a kernel."""


class KernelFault(Error):
    """A kernel did something that is undefined on a GPU, or that the simulator cannot run."""


class DeviceError(Error):
    """The driver or the GPU is missing, or refused a request."""
