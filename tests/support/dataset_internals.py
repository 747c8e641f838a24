"""The private parts of the dataset engine that tests inspect or replace.

They are imported only here, so that moving one changes no test.
"""

from orchestra.dataset._files import _csv_layout as csv_layout
from orchestra.dataset._files import _lines as lines
from orchestra.dataset._permutation import Permutation, splitmix64
from orchestra.dataset._tuning import profile, tuner
from orchestra.dataset._tuning.cores import available_cores
from orchestra.dataset._tuning.findings import findings_of
from orchestra.dataset._tuning.ownership import OWNERSHIP, Ownership
from orchestra.dataset._tuning.proposals import Proposal
from orchestra.dataset._tuning.worker_settings import Buffer, WorkerSettings
from orchestra.dataset._workers.pickling import pickled
from orchestra.dataset._workers.pool import Pool

__all__ = [
    "OWNERSHIP",
    "Buffer",
    "Ownership",
    "Permutation",
    "Pool",
    "Proposal",
    "WorkerSettings",
    "available_cores",
    "csv_layout",
    "findings_of",
    "lines",
    "pickled",
    "profile",
    "splitmix64",
    "tuner",
]
