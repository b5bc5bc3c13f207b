import pickle

import cloudpickle
import pytest

from genericfunc import generic_func


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_an_importable_function_goes_by_reference(notebook, pickler):
    notebook.run("@generic_func\ndef f(): return 'the body'")
    data = pickler.dumps(notebook.f)
    assert b"the body" not in data
    assert pickle.loads(data) is notebook.f


def test_loading_at_home_gives_the_function_itself(f):
    data = cloudpickle.dumps(f)
    f.register("cpu", len)
    assert pickle.loads(data) is f
    assert f.dispatch_dict == {"cpu": len}


def test_plain_pickle_copies_a_function_whose_parts_are_importable(python, unique):
    f = generic_func(unique)(max)
    f.register("reference", min)
    assert python(f"""
        import pickle
        from genericfunc import *
        f = pickle.loads({pickle.dumps(f)!r})
        print(f(1, 2), f.resolve("reference")(1, 2), GenericFunc.get({unique!r}) is f)
    """) == ["2 1 True"]


def test_a_local_function_carries_its_overrides_and_meets_those_of_the_other_process(python, f):
    @f.register("reference", when=lambda n: n > 0)
    def override(n):
        return "before " + f.resolve(after=override)(n)

    assert python(f"""
        import pickle
        from genericfunc import *
        register({f.name!r}, "theirs", lambda n: "theirs")
        f, again = (pickle.loads({cloudpickle.dumps(f)!r}) for _ in range(2))
        with Target("reference"):
            print(f(1), f(0), f.resolve("reference -keys=theirs")(1), f is again, sep=", ")
    """) == ["before default, default, theirs, True"]


def test_a_function_of_main_follows_the_pickler(python):
    by_reference, by_value = python("""
        import pickle, cloudpickle
        from genericfunc import *

        @generic_func
        def f(n):
            return 1

        @f.register("reference", when=lambda n: n > 0)
        def factorial(n):
            return n * f(n - 1)

        assert pickle.loads(pickle.dumps(f)) is pickle.loads(cloudpickle.dumps(f)) is f
        print(pickle.dumps(f), cloudpickle.dumps(f), sep="\\n")
    """)
    assert python(f"""
        import pickle
        from genericfunc import *
        with Target("reference"):
            print(pickle.loads({by_value})(4))

        @generic_func
        def f():
            return "this process's own"

        print(pickle.loads({by_reference})())
    """) == ["24", "this process's own"]
