import sys

import pytest


@pytest.fixture(autouse=True, params=["alone", "threaded"])
def threads(request, monkeypatch):
    """A trace works on private copies while other threads run, and a test runner may have some of its own."""
    count = 1 if request.param == "alone" else 2
    monkeypatch.setattr(sys, "_current_frames", lambda: dict.fromkeys(range(count)))
    return request.param
