"""TuckER: a core tensor, which all relations share, turns each relation into a matrix."""

from typing import Any

from kgtrain.core.score_models.parts import ScoreModel, StartingPoint, by_module, dropped


def _module(entity_dim: int, relation_dim: int, dropout: float) -> Any:
    import numpy as np
    import torch
    from torch import Tensor, nn

    class TuckER(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            core = torch.empty(relation_dim, entity_dim, entity_dim)
            self.core = nn.Parameter(core.uniform_(-0.1, 0.1))
            self.before, self.after = (nn.BatchNorm1d(entity_dim) for _ in range(2))

        def query(self, anchors: Tensor, relations: Tensor) -> Tensor:
            # A matrix costs far more to make than to use, so equal rows share one.
            rows, rate = relations.detach().contiguous().numpy(), dropout * self.training
            keys = rows.view(f"V{rows.itemsize * relation_dim}").ravel()
            _, first, kinds = np.unique(keys, return_index=True, return_inverse=True)
            order = torch.from_numpy(kinds.argsort(kind="stable"))
            matrices = torch.tensordot(relations[first], self.core, 1)
            anchors = dropped(self.before(anchors), rate).index_select(0, order)
            groups = zip(anchors.split(np.bincount(kinds).tolist()), matrices, strict=True)
            queries = torch.cat([group @ matrix for group, matrix in groups])
            return dropped(self.after(queries.index_select(0, order.argsort())), rate)

    return TuckER()


MODELS = [
    ScoreModel(
        "TuckER",
        by_module,
        "dot",
        StartingPoint(64, 12.0, 0.05, 0.0, {"double_ent": True, "module_lr": 0.03, "dropout": 0.3}),
        regularizer="Lp",  # at a weight of 0: dropout does more for it
        module=_module,
        weights_by_relation=True,
    )
]
