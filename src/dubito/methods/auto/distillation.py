"""Learning a teacher's answers, and measuring how near a student comes to them."""

from typing import NamedTuple, final

import torch
from torch import Tensor

from dubito.fit.stage import Stage, descend
from dubito.nn.inputs import Rows
from dubito.nn.network import Network

_WARM_UP_STEPS = 10


class Lessons(NamedTuple):
    """Rows, and each fold's teacher's outputs for them."""

    inputs: Rows
    outputs: Tensor  # [fold, row, output]
    weights: Tensor  # [fold, row] 0 where that teacher trained on the row, and is too sure of it
    judged: int  # so many first rows are not learnt
    batch_size: int
    blind_weights: Tensor | None = None  # [fold, row] 0 if it was made from a row of that fold


@final
class Distillation(Stage):
    """Descends KL(teacher || student). Each fold's teacher has a draw of the tail to itself."""

    def __init__(
        self,
        network: Network,
        lessons: Lessons,
        optimisers: list[torch.optim.Optimizer],
        generator: torch.Generator,
    ) -> None:
        super().__init__(generator)
        self.network, self.lessons, self.optimisers = network.train(), lessons, optimisers

    def step(self, index: int, done: float) -> None:
        self.set_pace(min((index + 1) / _WARM_UP_STEPS, 1 - done * index / (index + 1)))
        inputs, outputs, weights, judged, size, _ = self.lessons
        rows = torch.randint(judged, weights.shape[1], (size,), generator=self.generator)
        # [depth, fold, row, output], from folds that are members or else draws
        exits = self.network(inputs.take(rows)).transpose(0, 1).flatten(1, 2)
        kl = self.network.likelihood.kl(outputs[:, rows], exits)
        # The logarithm keeps a few wild rows, where a teacher is very sure, from taking over.
        descend((weights[:, rows] * kl.log1p()).mean(), *self.optimisers)

    @torch.no_grad()
    def divergence(self) -> float:
        """Between the folds' mean outputs, at the last exit, on rows that it has not learnt."""
        lessons, network = self.lessons, self.network.eval()
        chunks = torch.arange(lessons.judged).split(lessons.batch_size)
        student = torch.cat([network(lessons.inputs.take(rows))[0, -1] for rows in chunks], dim=1)
        teacher = lessons.outputs[:, : lessons.judged]
        return float(network.likelihood.kl(teacher.mean(0), student.mean(0)).log1p().mean())
