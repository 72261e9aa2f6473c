"""Whether a launcher, such as torchrun, has started this process as one rank of a job."""

import os


def is_rank() -> bool:
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return False
    # Some platforms set those for every job. Only torchrun has a use for a lone rank: a restart.
    return os.environ["WORLD_SIZE"] != "1" or "TORCHELASTIC_RUN_ID" in os.environ
