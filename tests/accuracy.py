"""The accuracy bound that every kernel is held to."""

import torch


def assert_as_accurate(ours, torchs, exact, name="result", slack=0):
    """Our error is at most twice torch's at that precision, plus 4 eps of the largest value."""
    assert (ours.shape, ours.dtype) == (torchs.shape, torchs.dtype), name
    if exact.numel() == 0:
        return
    ours_error, torchs_error = ((t.double() - exact).abs().max().item() for t in (ours, torchs))
    largest = exact.abs().max().item()
    if ours.dtype == torch.float64:
        # The oracle is no better than we are here, so its own rounding needs room.
        bound = 1e-12 * max(largest, 1)
    else:
        bound = 2 * torchs_error + 4 * torch.finfo(ours.dtype).eps * largest + slack
    assert ours_error <= bound, f"{name}: error {ours_error:.3g} exceeds {bound:.3g}"
