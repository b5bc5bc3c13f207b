import attrs
import pytest

from genericfunc import Target
from genericfunc.explanation import Explanation
from genericfunc.resolution import Refusal, first_accepting


def never(*args):
    pytest.fail("explain ran this")


def test_explain_gives_each_loser_its_reason_and_runs_nothing(f):
    f.register("cuda", never, name="picky", priority=9, when=lambda n: Refusal(f"n is {n}, not 4"))
    f.register("cuda", never, name="shy", priority=8, when=lambda n: False)
    f.register("cuda", never, name="best", priority=1)
    f.register("cuda", never, name="tied", priority=1, when=never)
    f.register("cuda", never, name="low")
    f.register("gpu", never, name="general")
    f.register("cpu", never, name="other")
    with Target("cuda"):
        explanation = f.explain(3)
    chosen = explanation.chosen
    assert (chosen.key, chosen.name, chosen.function) == ("cuda", "best", never)
    assert attrs.astuple(chosen.location) == (__name__.split(".")[0], __file__, never.__code__.co_firstlineno)
    assert [(each.name, each.reason) for each in explanation.rejected] == [
        ("picky", "n is 3, not 4"),
        ("shy", "its condition (when) is false"),
        ("tied", "it ties on priority with best, which sorts first"),
        ("low", "its priority 0 is below 1"),
        ("general", "the key 'cuda' comes before 'gpu'"),
        ("<lambda>", "an override applies"),
        ("other", "the target has no key 'cpu'"),
    ]
    title, _, winner, *losers = str(explanation).splitlines()
    assert "cuda, gpu" in title
    assert winner.split()[:3] == ["runs", "cuda", "best"]
    assert len(losers) == 7


def test_explain_says_when_there_is_no_target(f):
    f.register("cpu", never)
    explanation = f.explain()
    assert explanation.chosen.key is None
    assert explanation.rejected[0].reason == "there is no target"


def test_explain_knows_scoped_overrides(f):
    f.register("cpu", never)
    with Target("cpu"), f.scoped("cpu", len):
        explanation = f.explain()
    assert explanation.chosen.function is len
    assert explanation.chosen.location.file == __file__
    assert "scoped override len" in explanation.rejected[0].reason


def test_a_subclass_gets_back_what_it_attached(f):
    f._add("cpu", never, when=lambda n: n > 0, extra={"cost": 3})
    assert first_accepting(f._chain(Target("cpu")), (1,), {}).extra == {"cost": 3}
    assert first_accepting(f._chain(Target("cpu")), (0,), {}).key is None


def test_an_explanation_can_be_given_more_fields(f):
    @attrs.frozen(repr=False)
    class Longer(Explanation):
        source: str

    longer = Longer(**attrs.asdict(f.explain(), recurse=False), source="int main;")
    assert repr(longer) == str(f.explain())
