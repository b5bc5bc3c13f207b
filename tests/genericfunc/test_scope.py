import asyncio
import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from genericfunc import InvalidValueError, Target, TargetError, scope


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_targets_nest_re_enter_and_are_restored_after_an_exception():
    cpu, cuda = Target("cpu"), Target("cuda")
    with cpu as entered:
        with pytest.raises(ZeroDivisionError), cuda, cpu, cuda:
            raise ZeroDivisionError
        assert Target.current() is entered is cpu
    assert Target.current() is None
    with pytest.raises(TargetError, match="no current target"):
        Target.current(allow_none=False)


def test_the_default_target_is_for_every_thread_and_an_entered_one_for_its_own(f):
    f.register("cpu", lambda: "cpu")
    f.register("cuda", lambda: "cuda")
    assert f() == "default"
    Target.set_default("cpu")
    with Target("cuda"):
        assert (f(), in_another_thread(f)) == ("cuda", "cpu")
    assert Target.current() == Target("cpu")
    Target.set_default(None)
    assert f() == "default"


def test_tasks_keep_their_own_targets_and_scoped_overrides(f):
    async def task(spec, barrier):
        with Target(spec), f.scoped("gpu", lambda: spec):
            await barrier.wait()
            seen = Target.current().kind.name, f()
            await barrier.wait()
            return seen

    async def both():
        barrier = asyncio.Barrier(2)
        return await asyncio.gather(task("cuda", barrier), task("opencl", barrier))

    assert asyncio.run(both()) == [("cuda", "cuda"), ("opencl", "opencl")]


def test_blocks_in_generators_may_end_in_any_order(f):
    def holding(block):
        with block:
            yield

    blocks = [Target("cpu"), f.scoped("cuda", lambda: 1), Target("cuda"), f.scoped("cuda", lambda: 2)]
    held = [holding(block) for block in blocks]
    for generator in held:
        next(generator)
    seen = []
    for index in (0, 1, 3, 2):
        held[index].close()
        seen.append((str(Target.current()), f()))
    assert seen == [("cuda", 2), ("cuda", 2), ("cuda", "default"), ("None", "default")]


def test_leaving_a_target_that_was_not_entered_is_an_error():
    with pytest.raises(InvalidValueError, match="not in it"):
        Target("cpu").__exit__(None, None, None)


def test_a_scoped_override_outranks_every_registration_but_needs_its_key(f):
    f.register("cuda", lambda: "registered", priority=1000)
    with Target("cuda"):
        assert f() == "registered"
        with f.scoped("gpu", lambda: "outer"):
            with f.scoped("gpu", lambda: "inner"), f.scoped("cpu", lambda: "elsewhere"):
                assert f() == "inner"
            assert f() == "outer"
        assert f() == "registered"


def test_a_scoped_override_never_reaches_another_thread(f):
    Target.set_default("cpu")
    with f.scoped("cpu", lambda: "mine"):
        assert (f(), in_another_thread(f), f()) == ("mine", "default", "mine")


def test_a_finished_scoped_override_is_freed(f):
    def override(): ...

    with Target("cpu"), f.scoped("cpu", override):
        f(), f()
        token = scope.choices()
    reference = weakref.ref(override)
    del override
    gc.collect()
    assert reference() is None
    assert token != scope.choices()


def test_the_choices_token_follows_overrides_and_not_the_target(f):
    cuda = Target("cuda")
    tokens = [scope.choices()]
    with cuda:
        assert scope.choices() == tokens[0]
    with f.scoped("cpu", len):
        inside = scope.choices()
    assert scope.choices() == tokens[0] != inside
    for change in (
        lambda: f.register("cpu", len),
        lambda: f.unregister("cpu"),
        lambda: f.set_default(len),
        lambda: Target.set_default(cuda),
    ):
        change()
        tokens.append(scope.choices())
    assert len(set(tokens)) == len(tokens)


def test_many_targets_do_not_pile_up(f):
    first = Target("reference -model=first")
    reference = weakref.ref(first)
    with first:
        f()
    del first
    for n in range(1200):
        with Target(f"reference -model=m{n}"):
            assert f() == "default"
    gc.collect()
    assert reference() is None
    assert len(scope._OUTERMOST[2].untraced) <= scope.MOST_TABLES


def test_a_registration_is_seen_at_once_while_other_threads_call(f):
    Target.set_default("cpu")
    done = threading.Event()

    def hammer():
        while not done.is_set():
            f()

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(hammer) for _ in range(2)]
        try:
            for n in range(2000):
                f.register("cpu", lambda n=n: n, override=True)
                assert f() == n
        finally:
            done.set()
    assert [caller.result() for caller in callers] == [None, None]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_register_and_call(python):
    assert python("""
        import os
        from genericfunc import *
        f = generic_func(lambda: 0)
        if os.fork() == 0:
            f.register("reference", lambda: 7)
            with Target("reference"):
                os._exit(f())
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """) == ["7"]
