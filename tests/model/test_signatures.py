import pytest

from torchrepro.model.cells import signatures


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Error: bad pointer 0x7f3a00", "Error: bad pointer 0x55aa10"),
        ("Error: shape [2, 3, 4] for 1.5e-3", "Error: shape [128, 9] for 7"),
        ("Error: (64x3 and 4x5)", "Error: (8x16 and 32x5)"),
        ('Error: ASSERT at "/build/a/Conv.cpp":12', 'Error: ASSERT at "../b/c/Conv.cpp":99'),
        ("RuntimeError: CUDA error: fault\nadvice", "AcceleratorError: CUDA error: fault\nother"),
        ("E: CUDNN_STATUS_NOT_SUPPORTED. Contiguous?", "E: CUDNN_STATUS_NOT_SUPPORTED"),
    ],
)
def test_one_failure_has_one_signature(one, other):
    assert signatures.of_message(one) == signatures.of_message(other)


def test_a_signature_is_shown_without_torchs_request_for_a_better_message():
    message = "E: Expected ok() to be true, but got false.  (Could this error message be improved?)"
    assert signatures.shown(signatures.of_message(message)) == message.partition(".  ")[0]
    assert signatures.shown("E: one. Two") == "E: one. Two"


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("E: CUDNN_STATUS_NOT_SUPPORTED", "E: CUDNN_STATUS_INTERNAL_ERROR"),
        ("E: conv2d fails for float16", "E: conv3d fails for float16"),
        ("E: fails for float16", "E: fails for float32"),
        ("ValueError: no", "RuntimeError: no"),
    ],
)
def test_other_failures_have_other_signatures(one, other):
    assert signatures.of_message(one) != signatures.of_message(other)
