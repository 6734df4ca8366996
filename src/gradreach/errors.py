"""The exceptions that gradreach raises on purpose."""

from numbers import Integral


class GradreachError(ValueError):
    """A request that cannot be served. The message names the cause and the next step."""


class BackwardError(GradreachError, RuntimeError):
    """PyTorch refuses the backward pass, as it would in training."""


def whole_number(name: str, value: object, least: int) -> int:
    """The argument of this name as an int, if it is one from `least` on."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise GradreachError(f"{name} is {value!r}. Pass a whole number, at least {least}.")
    return int(value)
