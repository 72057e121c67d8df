"""A drafter that goes on learning from the answers of a run (Online Speculative Decoding, arXiv 2310.07177)."""

from __future__ import annotations

import copy
import os
import random
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.method import Guide, Method
from mmdecode.errors import is_out_of_memory, require
from mmdecode.speculative.checkpoint import Checkpoint
from mmdecode.speculative.download import SETTINGS
from mmdecode.speculative.msd import MSD
from mmdecode.training.objective import Objective, token_counts
from mmdecode.training.samples import Recorder, Sample

SHARE = 0.05  # of a run's time
_BATCH = 8  # answers per step, and per trial
_STEPS_PER_TRIAL = 2  # at least, so that judging takes little of the time
_REPLAYS = 6  # how often an answer may be learnt from, on average
_KEPT_BYTES = 2**28  # of answers
_RATE = 0.3  # the learning rate is this over the hidden size
_SOFTNESS = 0.5  # the emitted tokens are just what this run needs guessed
_ORIGIN = "learnt_from"  # in a saved drafter's `about`
_WARM_UP = 8  # steps


class OnlineLearner:
    """Decode with `methods`, and call `learn` between steps. The caller's own drafter stays as it was.

    New weights go into use only after beating the old ones on answers that neither has seen.
    """

    clock: ClassVar[Callable[[], float]] = time.perf_counter

    def __init__(self, methods: Sequence[Method], target: VisionAdapter, folder: Path | None = None) -> None:
        given = check_learning(methods, folder)
        start = _resumed(given, folder) or given
        start.check(target)
        self.target, self.folder = target, folder
        self.drafter = start.fork()
        network = start.checkpoint.network
        self._recorder = Recorder(() if network.predicts_states else network.taps(target.depth))
        self.methods = [*(self.drafter if method is given else method for method in methods), self._recorder]
        self.adopted = self.rejected = 0  # trials
        self.seconds = 0.0
        self.lacked_memory = False  # it then learns no more
        self._origin = os.fspath(given.path)

        self._began = OnlineLearner.clock()
        self._longest = 0.0  # of the latest pieces of work
        self._answers: deque[Sample] = deque()
        self._steps = self._untried_steps = 0
        self._steps_earned = 0.0
        self._rate = _RATE / network.shape.hidden_size
        self._in_use = {name: weight.to(torch.bfloat16) for name, weight in network.state_dict().items()}

    def learn(self) -> None:
        """As much as there is time for."""
        while (work := self._next_work()) and self._has_time():
            began = OnlineLearner.clock()
            self._do(work)
            took = OnlineLearner.clock() - began
            self.seconds += took
            self._longest = max(took, self._longest / 2)
        del self._recorder.samples[: -4 * _BATCH]  # answers may come faster than they can be learnt from

    def save(self) -> None:
        if self.folder is not None and (self.adopted or not (self.folder / SETTINGS).exists()):
            checkpoint = self._with_weights(self._in_use)
            replace(checkpoint, about={**checkpoint.about, _ORIGIN: self._origin}).save(self.folder)

    def _do(self, work: Callable[[], None]) -> None:
        try:
            with torch.inference_mode(False), torch.enable_grad():
                work()
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            self.lacked_memory = True
            self._answers.clear()
            for part in ("_objective", "_optimizer"):
                vars(self).pop(part, None)

    def _has_time(self) -> bool:
        return self.seconds + self._longest <= SHARE * (OnlineLearner.clock() - self._began)

    def _next_work(self) -> Callable[[], None] | None:
        if self.lacked_memory:
            return None
        can_step = self._steps + 1 <= self._steps_earned
        is_trial_due = self._untried_steps >= _STEPS_PER_TRIAL or not can_step
        if is_trial_due and len(self._recorder.samples) >= _BATCH:
            return self._take_answers
        return self._step if can_step else None

    @cached_property
    def _objective(self) -> Objective:
        is_guided = any(isinstance(method, Guide) for method in self.methods)
        checkpoint = self._with_weights(self._in_use)
        checkpoint.network.to(self.target.device, torch.float32).requires_grad_()
        objective = Objective(checkpoint, self.target, 0.0 if is_guided else _SOFTNESS, self.drafter.visual)
        return objective.to(self.target.device)

    @cached_property
    def _optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self._objective.network.parameters(), self._rate, (0.9, 0.95), weight_decay=0.0)

    def _with_weights(self, weights: dict[str, Tensor]) -> Checkpoint:
        network = copy.deepcopy(self.drafter.checkpoint.network)
        network.load_state_dict(weights)
        return replace(self.drafter.checkpoint, network=network)

    def _take_answers(self) -> None:
        fresh = self._recorder.samples.copy()
        self._recorder.samples.clear()
        self._objective.counts += token_counts(fresh, self.target.vocabulary)
        if self._untried_steps:
            self._try(fresh[-_BATCH:])
        self._answers += fresh
        self._steps_earned += _REPLAYS * len(fresh) / _BATCH
        while len(self._answers) > _BATCH and sum(own.nbytes for own in self._answers) > _KEPT_BYTES:
            self._answers.popleft()

    def _try(self, unseen: Sequence[Sample]) -> None:
        """Weights are judged as they would be used, in bfloat16. The old ones stay unless the new are better."""
        network = self._objective.network
        trained = {name: weight.clone() for name, weight in network.state_dict().items()}
        candidate = {name: weight.to(torch.bfloat16) for name, weight in trained.items()}
        scores = []
        for weights in (candidate, self._in_use):
            network.load_state_dict(weights)
            scores.append(self._objective.score(unseen, self._steps))
        self._untried_steps = 0
        if scores[0] < scores[1]:
            network.load_state_dict(trained)
            self._in_use = candidate
            self.drafter.bound(self.target).load(self._with_weights(candidate).network, self.target)
            self.adopted += 1
        else:  # training goes on from the old weights, more carefully
            self._optimizer.state.clear()
            self._rate *= 0.8
            self.rejected += 1

    def _step(self) -> None:
        self._steps += 1
        self._untried_steps += 1
        self._optimizer.param_groups[0]["lr"] = self._rate * min(1, self._steps / _WARM_UP)
        batch = random.Random(self._steps).sample(self._answers, min(_BATCH, len(self._answers)))
        self._objective(batch, self._steps).backward()
        torch.nn.utils.clip_grad_norm_(self._objective.network.parameters(), 0.5)
        self._optimizer.step()
        self._optimizer.zero_grad()


def check_learning(methods: Sequence[Method], folder: Path | None) -> MSD:
    """The one drafter that is to learn. `folder` is where it would be saved."""
    drafters = [method for method in methods if isinstance(method, MSD)]
    require(len(drafters) == 1, "--learn needs one trained drafter among the methods, such as -m msd:path=DIR.")
    if folder is not None:
        kind = drafters[0].checkpoint.network.kind
        require(kind == "MSD", f"A {kind} drafter can learn during a run, but only MSD's kind can be saved.")
        nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
        require(nearest.is_dir() and os.access(nearest, os.W_OK), f"Cannot write the drafter to {str(folder)!r}.")
        is_free = nearest != folder or not any(folder.iterdir())
        require(
            is_free or _resumed(drafters[0], folder),
            f"{str(folder)!r} is not empty, and holds neither this drafter nor what it has learnt. Choose another.",
        )
    return drafters[0]


def _resumed(drafter: MSD, folder: Path | None) -> MSD | None:
    """The drafter with what it learnt before its run was stopped, if `folder` holds that."""
    if folder is None or not (folder / SETTINGS).exists():
        return None
    if Path(drafter.path).expanduser().resolve() == folder.resolve():
        return drafter
    saved = replace(drafter, path=str(folder), revision=None)
    return saved if saved.checkpoint.about.get(_ORIGIN) == os.fspath(drafter.path) else None
