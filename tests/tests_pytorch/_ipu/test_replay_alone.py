"""The proof by itself, on plain functions whose reads and writes can be seen at a glance."""

import random
from types import SimpleNamespace

import pytest
from pytorch_lightning._ipu.base import cpython
from pytorch_lightning._ipu.replay.footprint import Footprint
from pytorch_lightning._ipu.replay.guards import Guards
from pytorch_lightning._ipu.replay.proof import Proof

pytestmark = pytest.mark.skipif(not cpython.is_supported(), reason="Proofs need CPython 3.8 or 3.11.")


class Settings:
    def __init__(self):
        self.used, self.unused, self.inner = 1, 2, SimpleNamespace(sizes=[3])


def prove(function):
    """Returns the reasons for which the proof has failed, and its guards."""
    reasons, footprint = [], Footprint(lambda tensor: False)
    Proof(footprint, reasons.append).run(function, (), {})
    return reasons, footprint.guards


def test_only_what_a_call_has_read_is_guarded():
    settings = Settings()
    reasons, found = prove(lambda: settings.used + sum(settings.inner.sizes))
    guards = Guards(found)
    settings.unused = 5
    assert (reasons, guards.first_broken()) == ([], None)
    settings.inner.sizes.append(4)
    assert guards.first_broken().subject() == "a `list`"
    settings.inner.sizes.pop()
    settings.used = True  # it is equal to 1, and yet a call could tell
    assert guards.first_broken().subject() == "`used`"


def test_a_call_that_counts_breaks_its_own_guard():
    settings = Settings()

    def count():
        settings.used += 1

    assert [guard.subject() for guard in prove(count)[1] if not guard.holds()] == ["`used`"]


def test_hidden_state_ends_the_proof():
    assert prove(lambda: random.random() + 1)[0] == ["it uses `Random.random`"]
