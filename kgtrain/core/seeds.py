"""Random streams that follow from the run's seed and their purpose, and from nothing else."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    TABLE = 0
    PARTITION = 1
    EDGE_ORDER = 2
    NEGATIVES = 3
    EVAL_TRIPLES = 4
    EVAL_CANDIDATES = 5
    HOLDOUT = 6
    CALIBRATION = 7
    INDEX = 8
    MIXING = 9
    RETRIEVAL = 10
    MEMORY = 11
    DIAGNOSTICS = 12
    REPORT = 13
    RULES = 14
    RERANKER = 15
    BUCKETS = 16
    FOLDS = 17


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))
