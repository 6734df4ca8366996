"""What `gradreach verify` found a file to prove."""

from dataclasses import dataclass

from rich.text import Text

from gradreach.bounds.certificate import outwards
from gradreach.bounds.checker.claim import Claim, Problem
from gradreach.layers.cell_ranges import Recurrence
from gradreach.words import counted


@dataclass(frozen=True)
class Verification:
    verified: bool
    log10_upper: float | None = None
    lag: int | None = None
    scope: str | None = None

    @staticmethod
    def of(proved: tuple[Problem, Claim] | None) -> "Verification":
        if proved is None:
            return Verification(False)
        problem, claim = proved
        lag = problem.model.lag if isinstance(problem.model, Recurrence) else None
        scope = "every input" if problem.inputs is None else "the inputs in the file's range"
        return Verification(True, float(claim.upper[-1]), lag, scope)

    def __rich__(self) -> Text:
        if self.log10_upper is None:
            return Text("Not verified: the witness fails to prove the claim for these weights.")
        span = "from input to output" if self.lag is None else f"over {counted(self.lag, 'step')}"
        return Text(
            f"Verified: with the weights in the file, the gain {span} is at most "
            f"{outwards(self.log10_upper)}, for {self.scope}."
        )
