"""Whether a launcher, such as torchrun, has started this process as one rank of a job."""

import os


def is_rank() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
