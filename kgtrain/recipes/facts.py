"""All that a recipe may know: no name, and nothing of the test split but that it exists."""

from dataclasses import dataclass
from typing import NamedTuple

# With fewer, the standard error of an MRR is above 0.03, which exceeds what there is to decide.
LEAST_VALID = 100


class TextFacts(NamedTuple):
    tokens: float = 32  # of a mean text
    width: int = 384
    weights: int = 0  # of an encoder, that fine-tuning changes


@dataclass(frozen=True)
class Facts:
    """The defaults describe no real run. They serve to check flags before the data is read."""

    entities: int = 1000
    relations: int = 10
    train: int = 10_000
    valid: int = 1000  # as many as the user's flags let a validation rank
    has_test: bool = True
    cores: int = 1
    memory: int = 2**34  # bytes
    flops: float = 1e11  # of one core, in matrix products
    text: TextFacts = TextFacts()  # noqa: RUF009
