"""One known fault hides no other."""

import numpy
import pytest
import torch

from support import STACK, cell, run
from torchrepro.model.cells import signatures
from torchrepro.model.cells.failures import Failure, stored_faults
from torchrepro.model.known import acceptance, matching
from torchrepro.model.known.expectations import Expectation, weigh
from torchrepro.shared.messages.outcomes import Outcome

SIX = "; ".join(f"{name} off by 1e-2" for name in "abcdef")
NAN, INF = float("nan"), float("inf")


def wrong(listed):
    """A new record, which holds every fault though its signature names six."""
    faults = stored_faults(listed)
    signature = Failure(Outcome.WRONG, None if faults else listed, faults).signature
    return cell(outcome="wrong", signature=signature, faults=faults)


def failed(assertion, got, expected):
    with pytest.raises(AssertionError) as caught:
        assertion(torch.tensor(got), torch.tensor(expected))
    message = f"AssertionError: {str(caught.value).strip()}"
    return cell(outcome="wrong", signature=signatures.of_message(message), message=message)


def is_known(seen, entries):
    return not weigh(seen, STACK, entries).is_new_failure


@pytest.mark.parametrize(
    ("expected", "seen", "covered"),
    [
        ("NOT_SUPPORTED", "Error: NOT_SUPPORTED", True),
        ("NOT_SUPPORTED", "Error: NOT_SUPPORTED_SHAPE", False),
        ("over 65535 rows", "Error: over N rows", True),
        ("y has NaN", "dy has NaN", False),
        ("dq has NaN", "dq has NaN; dk off by 1e0", False),
        ("has NaN", "dq has NaN; dk has NaN", True),
        ("dq has NaN; dk off by 1e0", "dq has NaN; dk off by 1e0", True),
        ("y off by 1e-3", "y off by 1e-1", False),
        ("y off by 1e-3", "y off by 1e0", False),
        ("y off by 1e2", "y off by 1e2 or more", True),
        ("y off by", "y off by 1e0", True),
        ("y\u00a0off\u00a0by\u00a01e-3", "y off by 1e-3", True),
        ("y\u00a0off\u00a0by\u00a01e-3", "y off by 1e-2", False),
        ("y", "y has NaN", True),
        ("bias off by 1e0", "head.bias off by 1e0", False),
        ("bias off by 1e0", "layer 1 bias off by 1e0", False),
        ("bias", "head.bias has NaN", False),
        ("head", "head.bias has NaN", False),
        ("off by", f"{SIX}; g off by 1e0", True),
        ("off by", f"{SIX}; g has NaN", False),
        (SIX, f"{SIX}; g off by 1e-2", False),
        (f"{SIX} and more", f"{SIX}; g off by 1e-2; h off by 1e0", True),
        (f"{SIX} and more", f"z off by 1e-5; {SIX}; g off by 1e-2", True),
        (f"{SIX} and more", f"{SIX}; g off by 1e-2; h has NaN", False),
        (f"{SIX} and more", f"{SIX}; g has the wrong Inf", False),
        (f"{SIX} and more", "a off by 1e1", False),
    ],
)
def test_what_an_expected_signature_covers(expected, seen, covered):
    assert matching.covers(expected, wrong(seen)) is covered


@pytest.mark.parametrize(
    ("seen", "alike"),
    [
        ("a off by 1e-1", True),
        ("a off by 1e0", False),
        ("a has NaN", False),
        ("g off by 1e-2", False),
    ],
)
def test_a_published_failure_stands_only_for_the_faults_that_it_names(seen, alike):
    published = cell(outcome="wrong", signature=f"{SIX} and more").failure
    assert matching.has_fault_like(published, *stored_faults(seen)) is alike


def test_an_old_record_that_says_and_more_is_matched_by_what_it_names():
    old = cell(outcome="wrong", signature=f"{SIX} and more")
    assert is_known(old, acceptance.accepted(run(old), ()))
    assert not matching.covers("a off by 1e-2", old)


@pytest.mark.parametrize(
    ("seen", "other"),
    [
        (f"{SIX}; g off by 1e-2; h off by 1e-2", f"{SIX}; g off by 1e-2; h has NaN"),
        (f"{SIX}; g has NaN", f"{SIX}; g has NaN; h off by 1e0"),
        ("AssertionError: assert ok", "AssertionError: assert ok and other"),
    ],
)
def test_accept_covers_just_what_was_seen(seen, other):
    entries = acceptance.accepted(run(wrong(seen)), ())
    assert (is_known(wrong(seen), entries), is_known(wrong(other), entries)) == (True, False)


@pytest.mark.parametrize(
    ("assertion", "off", "worse"),
    [
        (torch.testing.assert_close, [2.0, 2.0], [9.0, NAN]),
        (torch.testing.assert_close, [2.0, 2.0], [9.0, INF]),
        (torch.testing.assert_close, 2.0, NAN),
        (numpy.testing.assert_allclose, [2.0, 2.0], [9.0, NAN]),
    ],
)
def test_a_known_mismatch_in_an_assertion_covers_no_nan(assertion, off, worse):
    right = [1.0, 1.0] if isinstance(off, list) else 1.0
    finite, other = failed(assertion, off, right), failed(assertion, worse, right)
    assert finite.signature == other.signature
    released = [Expectation("conv", signature=finite.signature)]
    for entries in (released, acceptance.accepted(run(finite), ())):
        assert (is_known(finite, entries), is_known(other, entries)) == (True, False)
    assert is_known(other, acceptance.accepted(run(other), ()))
    assert is_known(other, [Expectation("conv", signature=matching.full_signature(other))])
