"""What gets checked and timed: one implementation of one workload, in one variant."""

from typing import NamedTuple

from benchmarks.gpu_suite.models import MODELS
from benchmarks.gpu_suite.workloads import WORKLOADS

OURS, RUNNER_UP = "tkdsl", "tkdsl runner-up"


def find_workload(name):
    return MODELS.get(name) or WORKLOADS[name]


class Entry(NamedTuple):
    """`variant` is a place in the scheduler's shortlist, or in a peer's configurations."""

    workload: str
    implementation: str = OURS
    variant: int = 0

    @property
    def peer(self):
        return next((peer for peer in find_workload(self.workload).peers if peer.name == self.implementation), None)


def our_entries(name):
    return [Entry(name), *(Entry(name, RUNNER_UP, 1 + i) for i in range(find_workload(name).runners_up))]


def peer_entries(name):
    """A list for each peer."""
    return [[Entry(name, peer.name, i) for i in range(len(peer.configurations))] for peer in find_workload(name).peers]
