"""What the scheduler and the workers tell each other in each step.

A block is what has a key. A page is one of vLLM's blocks, in one cache group. They cover the same tokens, unless
the groups' sizes differ: then a block is several pages of some groups.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvcluster._core.types import Int64Array
from kvcluster.integrations._vllm.content.adapters import Claim
from kvcluster.integrations._vllm.identity import Identity

# In place of a page that has left its sliding window.
NO_PAGE = -1


class Job(NamedTuple):
    """Move the blocks of `keys[start:]`. For each cache group, `pages` has a row of page numbers per block."""

    number: int
    request_id: str
    keys: Int64Array
    start: int
    pages: list[Int64Array]
    # Pages in front of `start` have left their window, so the request cannot go on from just any of these blocks.
    follows_gap: bool = False
    # The adapter that the keys name.
    claim: Claim | None = None

    @property
    def num_blocks(self) -> int:
        return len(self.keys) - self.start

    def voided(self) -> "Job":
        """A job with no keys moves nothing, and fails."""
        return self._replace(keys=self.keys[:0], start=0)

    @property
    def may_end_early(self) -> bool:
        """Whether leading blocks are of use without the rest. They are not if their window was never loaded."""
        return len(self.pages) == 1 and not self.follows_gap and NO_PAGE not in self.pages[0]


class Outcome(NamedTuple):
    """One rank's result, in blocks. The rest of a save was there already."""

    job_number: int
    num_moved: int
    num_failed: int


class Verdict(NamedTuple):
    """One rank has checked the claims of all passes up to `num_passes`."""

    rank_token: str
    num_passes: int
    wrong: list[Claim]


@dataclass
class Step:
    loads: list[Job]
    saves: list[Job]
    # Sent once, as soon as every rank knows its weights.
    identity: Identity | None
    # The model does not run in this step, so the engine is only waiting for transfers.
    is_idle: bool
    # The forward passes so far, with this step's. By this a worker notices one that it has not finished.
    num_passes: int
    # The adapters that this pass is thought to run with.
    claims: list[Claim] = field(default_factory=list)
