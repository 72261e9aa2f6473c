"""The Python API, by which the commands work too. What their --help shows of it is here."""

from kgtrain.config.options import BatchSettings, LossSettings

TOP, PATHS = 10, 3
FOLDS, AUDITED = 5, 100
TUNE_SECONDS = 600
AUDIT_FLAGS = "model_name", "hidden_dim", "epochs", "time_limit", "seed", "num_proc", "gpu"
HOST, PORT, TOKEN_VARIABLE = "127.0.0.1", 8000, "KGTRAIN_TOKEN"
PARTS = "head", "relation", "tail"
MEASURES = "cosine", "dot", "l1", "l2", "ext_jaccard"
OF_A_STEP = *vars(LossSettings()), *vars(BatchSettings()), "lr"
FROM_THE_RUN = *OF_A_STEP, "megabatch_size", "recalibration_interval"
DIAGNOSE_FLAGS = *FROM_THE_RUN, "diagnostics_repeats", "exact_gradient", "seed", "num_thread"
