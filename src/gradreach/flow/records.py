"""What `measure` returns."""

from dataclasses import dataclass

import numpy as np

from gradreach.chain.scaled import Array
from gradreach.viewable import Viewable

# The error counts as arriving while it keeps this share of its size: 1e-2.
LOG10_REACH = -2.0


@dataclass(frozen=True)
class Site:
    """The error at one module call's output.

    `log10_norm` is -inf only for a true zero. It is NaN where `status` is "rounded" (a zero that
    rounding made), "unseen" (the error there cannot be read) or "nonfinite".
    """

    name: str
    call: int
    log10_norm: float
    status: str = "measured"


@dataclass(frozen=True, eq=False)
class Timeline:
    """The error through time, in one recurrent layer or looped module, or at the input."""

    log10_norm: Array  # (rows, T): the total dL/dh_t
    log10_by_lag: Array  # (T,): the last step's error alone; NaN at lags that no sequence has
    need: int  # the distance from the first step to the first that the loss reaches directly

    @property
    def steps(self) -> int:
        return len(self.log10_by_lag)

    @property
    def reach(self) -> int:
        """The largest lag up to which the last step's error stays above 1e-2 of its size."""
        arrives = np.append(self.log10_by_lag > LOG10_REACH, False)
        return max(int(arrives.argmin()) - 1, 0)


@dataclass(frozen=True, eq=False, repr=False)
class Flow(Viewable):
    depth: tuple[Site, ...]
    time: dict[str, Timeline]
    notes: tuple[str, ...] = ()
