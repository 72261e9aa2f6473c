"""DGL-KE's published one-GPU settings for FB15k, and the test MRR that it published for them."""

from __future__ import annotations  # a peer reads this file on Python 3.7

from dataclasses import dataclass

_SIZES = "--batch_size 1000 --neg_sample_size 200"


@dataclass(frozen=True)
class Published:
    flags: str
    steps: int
    mrr: float | None  # None where a defect in DGL-KE's scores makes its figure meaningless
    # Steps in a timed interval, a few seconds' worth where one step is not already more.
    peer_interval: int
    our_interval: int


MODELS = {
    "ComplEx": Published(
        f"{_SIZES} --hidden_dim 400 -g 143 --lr 0.1 -rc 2e-6", 24000, 0.757, 40, 200
    ),
    "DistMult": Published(
        f"{_SIZES} --hidden_dim 400 -g 143 --lr 0.08 -rc 2e-6", 24000, 0.696, 40, 200
    ),
    "TransE_l2": Published(
        f"{_SIZES} --hidden_dim 400 -g 19.9 --lr 0.25 -rc 1e-9", 24000, 0.649, 40, 200
    ),
    "TransE_l1": Published(
        f"{_SIZES} --hidden_dim 400 -g 16 --lr 0.01 -rc 1e-7", 24000, 0.672, 16, 100
    ),
    "RotatE": Published(
        "--batch_size 2048 --neg_sample_size 256 --hidden_dim 200 -g 12 --lr 0.009 -rc 1e-7 "
        "-de --neg_deg_sample",
        20000,
        0.726,
        1,
        20,
    ),
    "RESCAL": Published(f"{_SIZES} --hidden_dim 500 -g 24 --lr 0.03 -rc 2e-6", 24000, None, 1, 10),
    "TransR": Published(f"{_SIZES} --hidden_dim 200 -g 8 --lr 0.015 -rc 5e-8", 24000, None, 1, 4),
}


def flags_of(model: str) -> str:
    return f"--model_name {model} {MODELS[model].flags} -adv"
