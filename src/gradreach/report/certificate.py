"""A certificate for the terminal: the classical, proved and found values side by side."""

import math
from decimal import ROUND_FLOOR

import numpy as np
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from gradreach.bounds.certificate import Certificate, outwards, rounded
from gradreach.report.terminal import plain
from gradreach.words import counted, power


def render(certificate: Certificate) -> RenderableType:
    c = certificate
    span = "input to output" if c.lag is None else f"state to state over {counted(c.lag, 'step')}"
    bounds = {
        "classical": c.log10_classical,
        "norm product": c.log10_norm_product,
        "proved": c.log10_upper,
    }
    shown = {name: log for name, log in bounds.items() if log is not None}
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in (*shown, "found"):
        table.add_column(name, justify="right", style="bold" if name == "proved" else "")
    table.add_row("largest gain", *map(outwards, shown.values()), power(c.log10_found))
    logs = *(np.ceil(100 * log) / 100 for log in shown.values()), c.log10_found
    table.add_row("log10", *(f"{log:z.2f}" for log in logs))
    lines = [f"`found` is the largest gain seen, for {c.found_for}."]
    if c.log10_lower > -math.inf:
        lines.append(f"Smallest gain, proved: {outwards(c.log10_lower, -1)}.")
    if c.rate is not None and c.rate < math.inf:
        lines.append(f"Growth per step at all lags, proved: {rounded(c.rate, 4)}.")
    if c.radius_is_at_hand and c.largest_radius is not None:
        radius = rounded(c.largest_radius, 2, ROUND_FLOOR)
        lines.append(f"Largest radius with a proof of decay: {radius}.")
    title = plain(f"{c.subject}: {span}", "bold")
    return Group(title, table, Text(" ".join(lines)), Text(c.conclusion, "bold"))
