"""Torch's own samples and error cases for its operators, forward and backward, through the back end."""

import random
import warnings

import pytest
from hypothesis import settings
from pytorch.samples import batches, cases_of, check_samples
from support import require

SHARDS = 64
SAMPLED_OPS = 10
MUST_BE_KERNELS = ("clamp", "addmm", "transpose")


@pytest.fixture(scope="module")
def op_db():
    """Imported only now, since that takes seconds, and changes the profile of Hypothesis."""
    require("expecttest")
    profile = settings.get_current_profile_name()
    from torch.testing._internal.common_methods_invocations import op_db

    settings.load_profile(profile)
    with warnings.catch_warnings(action="ignore"):
        yield {info.full_name: info for info in op_db if "jiterator" not in info.name}  # which needs a GPU


def verdicts(info, cases):
    found = []
    for kind, names in batches(info.op, cases):
        try:
            found += check_samples(info.op, kind, [cases[name] for name in names])
        except Exception as error:
            error.add_note(f"in {info.full_name}, among {names}")
            raise
    return [verdict for verdict, *_ in found]


@pytest.mark.thorough
def test_a_seeded_sample(op_db):
    choices, found = random.Random(0), []
    for name in choices.sample(sorted(op_db), len(op_db)):
        cases = cases_of(op_db[name])
        if of_this_op := verdicts(op_db[name], dict(choices.sample(list(cases.items()), min(2, len(cases))))):
            found.append(of_this_op)
        if len(found) == SAMPLED_OPS:
            break
    assert sum("compiled" in x for x in found) > SAMPLED_OPS // 2


@pytest.mark.parametrize("name", MUST_BE_KERNELS)
def test_samples_run_as_kernels(op_db, name):
    cases = {case: x for case, x in cases_of(op_db[name]).items() if case == "transposed"}
    assert verdicts(op_db[name], cases) == ["compiled"]


@pytest.mark.thorough
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_sample(op_db, shard):
    assert [x for info in list(op_db.values())[shard::SHARDS] for x in verdicts(info, cases_of(info))]
