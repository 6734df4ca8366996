"""`watch`: one record per optimiser step, and each finding as it begins."""

import json
import time
import zlib
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradreach.capture.step import require_module
from gradreach.capture.training.listening import uncompiled, untraced
from gradreach.capture.training.objective import Objective
from gradreach.capture.training.ranks import Team, is_distributed
from gradreach.capture.training.taps import Invocation
from gradreach.capture.wrappers import parameters_of, shard_count
from gradreach.chain.scaled import log10_hypot
from gradreach.demands import Demands, Ignore
from gradreach.errors import GradreachError
from gradreach.findings import Finding
from gradreach.names import is_inside
from gradreach.watching.examiner import Examiner
from gradreach.watching.ledger import Ledger
from gradreach.watching.outlets import Outlet, Outlets, warn
from gradreach.watching.probe import Probe, Sum
from gradreach.watching.readings import Reading, over_ranks
from gradreach.watching.records import Record
from gradreach.watching.settings import Settings
from gradreach.words import listed

HISTORY = 1000


def watch(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    every: int = 1,
    log: Outlet | Sequence[Outlet] | None = None,
    scaler: GradScaler | None = None,
    probe_every: int | None = 500,
    replay: bool = True,
    start: int | None = None,
    need: int | None = None,
    time_axis: int | None = None,
    ignore: Ignore = (),
) -> "Watcher":
    """Watch the training loop inside `with watch(model, optimizer) as watcher:`.

    every: keep a record of each so many steps. Non-finite gradients are caught on all of them.
    log: a path for a JSON Lines log, a function that takes each record, or a list of those.
    scaler: the GradScaler. It is found anyway if `backward` is called on what it scaled.
    probe_every: replay each so many steps in full, for the reach of recurrent layers and for
        faults that norms do not show. With None, only a symptom leads to a replay.
    replay: with False, the model is never run again, and findings come from the norms alone.
    start: the number of the first step. By default 0, or the one after the log's last record.
    need, time_axis, ignore: as for `check`.
    """
    require_module(model)
    if not isinstance(optimizer, Optimizer):
        raise GradreachError(
            f"`optimizer` must be a torch.optim.Optimizer, not a {type(optimizer).__name__}."
        )
    optimizer = _innermost(optimizer)
    if _held_by(optimizer).isdisjoint(map(id, model.parameters())):
        raise GradreachError(
            "The optimiser holds none of the model's parameters. Pass the one that trains it."
        )
    demands = Demands.of(need, time_axis=time_axis, ignore=ignore)
    settings = Settings(every, scaler, probe_every, replay, start, demands)
    return Watcher(model, optimizer, Outlets(log), settings)


def _innermost(optimizer: Optimizer) -> Optimizer:
    """Lightning and Accelerate wrap the optimiser that takes the steps."""
    inner = getattr(optimizer, "optimizer", None)
    return _innermost(inner) if isinstance(inner, Optimizer) else optimizer


def _held_by(optimizer: Optimizer) -> set[int]:
    return set(map(id, parameters_of(optimizer)))


class Watcher:
    """What `watch` returns. In a distributed job, only rank 0 has anything to show."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, outlets: Outlets, settings: Settings
    ) -> None:
        self.findings: list[Finding] = []  # each with the `step` at which it began
        self.notes: list[str] = []  # what could not be seen
        self._history: deque[list[Any]] = deque(maxlen=HISTORY)
        self._optimizer, self._outlets, self._settings = optimizer, outlets, settings
        self._ledger = Ledger(settings.demands)
        self._probe = probe = Probe(model, settings.scaler, self._examine, self._fail)
        self._names = tuple(probe.parameters)
        held = _held_by(optimizer)
        trained = [
            index
            for index, p in enumerate(probe.parameters.values())
            if id(p) in held and p.requires_grad
        ]
        self._examiner = Examiner(
            probe.network, probe.layers, trained, settings, self._agree, probe.taps.without_grad
        )
        self._team: Team | None = None
        self._undo: ExitStack | None = None
        self._first = self._taken = self._attached = 0
        self._reach: dict[str, int] = {}
        self._has_failed = False

    @property
    def history(self) -> list[Record]:
        """The last 1,000 records, oldest first."""
        if self._undo is None:
            raise GradreachError("Nothing has been watched. Train inside `with watch(...)`.")
        return list(map(self._built, self._history.copy()))

    def __enter__(self) -> Self:
        if self._undo is not None:
            raise GradreachError("This watcher has been used. Call watch(...) again.")
        with ExitStack() as undo:
            if is_distributed():
                self._team = Team(str(zlib.crc32(repr(self._names).encode())))
                undo.callback(self._team.leave)
            if self._is_reporter:
                undo.callback(self._outlets.close)
                self._first = self._outlets.open(self._probe.layers, self._names)
            if self._settings.start is not None:
                self._first = int(self._settings.start)
            undo.callback(self._read_letters)
            undo.callback(self._probe.attach())
            undo.callback(self._optimizer.register_step_post_hook(untraced(self._on_step)).remove)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Take everything off the model, and close the log."""
        try:
            if self._undo:
                self._undo.close()
        except Exception as error:
            self._fail(error)

    @property
    def _is_reporter(self) -> bool:
        return self._team is None or self._team.rank == 0

    def _fail(self, error: Exception) -> None:
        # This may be deep inside PyTorch's own loop over hooks, so they stay on until `close`.
        self._probe.taps.on = False
        if not self._has_failed:
            self._has_failed = True
            warn("has stopped", error)
            if self._team:
                with suppress(Exception):
                    self._team.leave()

    def _agree(self, wants_replay: bool) -> bool:
        if self._team and self._probe.is_sharded:
            return self._team.any_wants(wants_replay)
        return wants_replay

    def _examine(self, reading: Reading, calls: list[Invocation], loss: Objective | None) -> None:
        is_recorded = self._probe.taps.measuring
        verdict = self._examiner.examine(
            self._taken, is_recorded, reading, calls, loss, self._ledger.causes
        )
        self._reach = verdict.reach or self._reach
        if verdict.note:
            self._note(verdict.note)
        if verdict.is_complete and self._ledger.settle(verdict.findings):
            self._examiner.forget()
        if verdict.findings:
            self._raise([replace(finding, step=self._taken) for finding in verdict.findings])
        if not reading.is_finite:
            self._read_letters()

    def _raise(self, findings: list[Finding]) -> None:
        """Their steps count from this watcher's first."""
        for finding in self._ledger.enter(findings):
            if self._team and self._team.rank:
                message = f"On rank {self._team.rank}: {finding.message}"
                self._team.post(json.dumps(replace(finding, message=message).to_dict()))
            else:
                self.findings.append(replace(finding, step=self._first + (finding.step or 0)))
                self._outlets.finding(self.findings[-1])

    def _read_letters(self) -> None:
        if self._team and self._is_reporter and not self._has_failed:
            self._raise([Finding.from_dict(json.loads(text)) for text in self._team.letters()])

    def _note(self, note: str) -> None:
        if self._is_reporter and note not in self.notes:
            self.notes.append(note)
            self._outlets.note(note)

    @uncompiled(callees=True)
    def _on_step(self, optimizer: Optimizer, *_: Any) -> None:
        probe = self._probe
        try:
            if self._has_failed:
                return
            # A fused optimiser is called even on a step that the GradScaler wants skipped.
            if getattr(optimizer, "found_inf", False):
                probe.drop_step()
                return
            total = probe.close_step()
            if probe.taps.measuring:
                self._record(self._over_ranks(total, self._team) if self._team else total)
            self._taken += 1
            probe.taps.measuring = self._taken % self._settings.every == 0
        except Exception as error:
            self._fail(error)

    def _over_ranks(self, own: Sum, team: Team) -> Sum:
        messages = team.gather(np.concatenate([[own.loss], own.errors, own.grads]).tobytes())
        if not messages:
            return own
        self._read_letters()
        if len(messages) < team.size:
            self._note(
                f"Only {len(messages)} of the {team.size} ranks are watching, "
                "so the figures are estimated from those."
            )
        figures = np.stack([np.frombuffer(message) for message in messages])
        shards = [shard_count(parameter) for parameter in self._probe.parameters.values()]
        logs = over_ranks(figures[:, 1:], np.array([1 / team.size] * len(own.errors) + shards))
        return Sum(float(figures[:, 0].mean()), *np.split(logs, [len(own.errors)]))

    def _record(self, total: Sum) -> None:
        if not self._is_reporter:
            return
        probe = self._probe
        if not self._history:
            self._note_unseen(total)
        findings = tuple(self.findings[self._attached :])
        step = self._first + self._taken
        self._history.append([(step, time.time(), total, self._reach, probe.skipped, findings)])
        self._reach, probe.skipped, self._attached = {}, 0, len(self.findings)
        if self._outlets.takes_records:
            self._outlets.record(self._built(self._history[-1]))

    def _built(self, cell: list[Any]) -> Record:
        """A cell holds the makings of a record until somebody looks at it."""
        entry = cell[0]
        if isinstance(entry, Record):
            return entry
        step, when, (loss, errors, grads), *rest = entry
        errors.flags.writeable = grads.flags.writeable = False
        norm, layers = float(log10_hypot(grads)), self._probe.layers
        record = Record(step, when, loss, norm, layers, errors, self._names, grads, *rest)
        cell[0] = record
        return record

    def _note_unseen(self, total: Sum) -> None:
        fed = [name for name, log in zip(self._names, total.grads, strict=True) if log > -np.inf]
        unseen = [
            layer
            for layer, log in zip(self._probe.layers, total.errors, strict=True)
            if layer and np.isnan(log) and any(is_inside(name, layer) for name in fed)
        ]
        if unseen:
            self._note(
                f"Could not see the error at {listed(unseen)}, only at the parameters: "
                "that code runs under torch.compile or TorchScript, or not through a module call, "
                "or its gradients do not come from `backward`."
            )
