"""The driver of the long runs notices every way in which a program can fail, and goes on."""

import contextlib
import os
import signal
import time

from tests.random_programs import fuzzing


def test_an_error_a_crash_and_a_hang_are_failures_that_the_next_program_does_not_see():
    with contextlib.closing(fuzzing.Worker(patience=300)) as worker:
        assert "ValueError" in worker.failure_of(int, "no number")
        assert f"status -{signal.SIGKILL:d}" in worker.failure_of(signal.raise_signal, signal.SIGKILL)
        assert worker.failure_of(os.getpid) is None
        worker.patience = 0.01
        assert "had not ended" in worker.failure_of(time.sleep, 1000)


def test_it_prints_the_failing_seeds_and_the_length_of_the_last_clean_run(monkeypatch, capsys):
    monkeypatch.setattr(
        fuzzing.Worker, "failure_of", lambda self, check, seed, spec: seed in (11, 13) and "Wrong."
    )
    assert fuzzing.fuzz(range(10, 20), ["definition"], ["cpu"], 300) == [11, 13]
    printed = capsys.readouterr().out
    assert "FAILED --from 13 --count 1 --kind definition --target 'cpu'\nWrong." in printed
    assert printed.endswith("Failing seeds: 11, 13. The last 6 programs were clean.\n")
