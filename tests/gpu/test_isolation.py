"""The workers that keep a kernel's hang or fault from everything else."""

import operator
import os
import sys
import time

import pytest

from benchmarks.gpu_suite import isolation


@pytest.mark.parametrize(
    "task, seconds, status, problem",
    [
        ((operator.truediv, 1, 0), 600, "failed", "ZeroDivisionError"),
        ((sys.exit, "it differs"), 600, "failed", "it differs"),
        ((os._exit, 9), 600, "failed", "died"),
        ((time.sleep, 3600), 0.1, "hung", "no answer"),
    ],
)
@pytest.mark.sampled(2)
def test_the_worker_carries_on_in_a_new_process(task, seconds, status, problem):
    with isolation.Worker(1800) as worker:
        first = worker.run(600, os.getpid).value
        assert worker.run(600, os.getpid).value == first
        outcome = worker.run(seconds, *task)
        assert outcome.status == status and problem in outcome.problem
        assert worker.run(600, os.getpid).value not in (None, first)


def test_a_task_that_the_deadline_cuts_short_has_not_hung():
    with isolation.Worker(0.5) as worker:
        assert worker.run(600, time.sleep, 3600).status == "out of time"


def test_a_pool_runs_its_other_jobs_while_one_hangs():
    outcomes = []

    def hang(worker):
        outcomes.append(worker.run(3600, time.sleep, 3600).status)

    def add(worker):
        outcomes.append(worker.run(600, operator.add, 1, 2).value)
        if len(outcomes) == 3:
            pool.cancel()

    with isolation.Pool(2) as pool:
        pool.allow_until(time.monotonic() + 600)
        pool.run([hang, add, add, add])
    assert outcomes[:3] == [3] * 3 and outcomes[3] != "ok"
