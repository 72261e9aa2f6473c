"""Losses and penalties."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kgtrain.config.options import LossSettings


def triple_losses(
    settings: LossSettings, positive: Tensor, negative: Tensor, counted: Tensor
) -> tuple[Tensor, Tensor]:
    """Each triple's positive and negative loss, (n,) each. Its loss is the mean of the two.

    positive: (n,) scores. negative: (n, m) scores, of which `counted` (n, m) marks the real ones.
    A pairwise loss has no such parts, so it is returned as both.
    """

    def shortfall(margins: Tensor) -> Tensor:
        if settings.hinge:
            return torch.relu(settings.margin - margins)
        return torch.nn.functional.softplus(-margins)

    temperature = settings.adversarial_temperature if settings.neg_adversarial_sampling else 0.0
    shares = (temperature * negative.detach()).masked_fill(~counted, -torch.inf).softmax(-1)
    shares = shares.masked_fill(~counted, 0)  # where none counts, they are not numbers
    if settings.pairwise:
        loss = (shares * shortfall(positive.unsqueeze(-1) - negative)).sum(-1)
        return loss, loss
    return shortfall(positive), (shares * shortfall(-negative)).sum(-1)


def softmax_losses(positive: Tensor, negative: Tensor, counted: Tensor) -> Tensor:
    """The cross-entropy (n,) of each positive (n,) among its `counted` negatives (n, m)."""
    scores = torch.cat([positive.unsqueeze(-1), negative.masked_fill(~counted, -torch.inf)], -1)
    return scores.logsumexp(-1) - positive


def sampled_softmax_losses(
    scores: Sequence[Tensor], ids: Sequence[Tensor], admitted: Tensor | None
) -> Tensor:
    """A triple's answer and anchor count once each, whether or not they were drawn.

    scores: of the answers (n,), the anchors (n,) and the candidates (n, m), whose ids are (n,),
    (n,) and (m,). If only some of the last two may count, `admitted` (n, 1 + m) marks them.
    """
    answers, anchors, candidates = ids[0][..., None], ids[1][..., None], ids[2][..., None, :]
    counted = torch.cat([anchors != answers, (candidates != anchors) & (candidates != answers)], -1)
    negative = torch.cat([scores[1][..., None], scores[2]], -1)
    return softmax_losses(scores[0], negative, counted if admitted is None else counted & admitted)


def power_sum(rows: Tensor, norm: int, is_complex: bool) -> Tensor:
    """The sum of |x| ** norm over real coordinates, or over complex ones."""
    return (torch.complex(*rows.chunk(2, -1)) if is_complex else rows).abs().pow(norm).sum()
