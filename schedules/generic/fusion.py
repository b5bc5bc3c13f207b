"""The fuser, which decides where one kernel ends and the next begins. A model and a definition both ask it.

`stored_vertices` picks the values that go to memory, and a model is cut into groups of nodes there. Between those
values, `fuse_stages` inlines what is cheap, and a target's hooks attach the rest to the loops of its consumer.
"""

from collections.abc import Set

from genericfunc import generic_func
from schedules.analysis.dataflow import StageGraph, Vertex, downstream
from schedules.analysis.reduction import is_short
from schedules.analysis.stencil import has_edges
from schedules.analysis.strips import Strips, strips_from
from schedules.generic.inlining import inline_cheap_stages
from schedules.generic.normal_form import normalize
from schedules.generic.sharing import share_loops
from schedules.schedule.schedule import Schedule


@generic_func("schedules.streams_contractions")
def streams_contractions() -> bool:
    """Whether the current target's hook makes one kernel of the two contractions that `match_strips` finds."""
    return False


def fuse_stages(schedule: Schedule) -> Schedule:
    """Inlines the stages of a plain schedule that are not worth storing, which leaves it ready for the hooks."""
    if any(stage.inlining_obstacle() is None for stage in normalize(share_loops(schedule)).stages):
        stored = stored_vertices(StageGraph.of(schedule))
        inline_cheap_stages(schedule, {vertex.pattern.stage for vertex in stored})
        normalize(schedule)  # Inlining may reveal a contraction.
    return schedule


def stored_vertices(graph: StageGraph) -> set[Vertex]:
    """The vertices that end a kernel: the last of each anchor's epilogue, and the ends of reduction chains."""
    anchored: set[Vertex] = set()
    for vertex in graph.vertices:  # An anchor inside a model's node lasts until that node ends.
        if vertex.pattern.is_anchor or any(
            producer in anchored and not producer.is_boundary for producer in vertex.producers.values()
        ):
            anchored.add(vertex)
    stored = set()
    anchors = [vertex for vertex in graph.vertices if vertex in anchored and vertex.is_boundary]
    for anchor in reversed(anchors):
        epilogue = _epilogue(anchor, anchored)
        anchored.update(epilogue)
        if not (_is_stencil(anchor) and _feeds_stencils(epilogue[-1])):
            stored.add(epilogue[-1])
    stored |= _chain_ends(graph, anchored)
    # Resolved first, so that a mere question is not listed among the schedules that a call went through.
    if anchored and streams_contractions.resolve()():
        streamed: set[Vertex] = set()
        for vertex in graph.vertices:
            strips = strips_from(vertex) if vertex.pattern.is_anchor and vertex not in streamed else None
            if isinstance(strips, Strips):
                streamed.update(strips.vertices)
                stored.difference_update(strips.vertices[:-1])
            else:
                vertex.refusal = strips
    return stored


def _is_stencil(vertex: Vertex) -> bool:
    """Whether it reduces over a window with clamped or reflected edges, as an image filter does."""
    pattern = vertex.pattern
    return pattern.is_anchor and pattern.contraction is None and has_edges(pattern.stage)


def _feeds_stencils(vertex: Vertex) -> bool:
    """Such a value stays in its readers' group, where a hook may keep only a few rows of it."""
    return bool(vertex.consumers) and not vertex.is_output and all(map(_is_stencil, vertex.consumers))


def _epilogue(anchor: Vertex, taken: Set[Vertex]) -> list[Vertex]:
    """The anchor, and the longest run of elementwise consumers after which only the last is needed."""
    run, length = [anchor], 1
    for vertex, is_all in downstream(anchor):
        inside = (tensor for tensor, producer in vertex.producers.items() if producer in run)
        if run[-1].is_output or vertex in taken or not vertex.pattern.pointwise.issuperset(inside):
            break
        run.append(vertex)
        if is_all and vertex.is_boundary:
            length = len(run)
    return run[:length]


def _chain_ends(graph: StageGraph, anchored: Set[Vertex]) -> set[Vertex]:
    """The last stage after a reduction, where an anchor or a reduction with other rows reads it next."""
    operands: set[Vertex] = set()
    for vertex in reversed(graph.vertices):
        pattern, producers = vertex.pattern, vertex.producers
        if vertex in anchored or (vertex in operands and (pattern.is_view or not vertex.is_boundary)):
            operands.update(producers.values())
        elif pattern.is_reduction:
            operands.update(producers[tensor] for tensor in pattern.broadcast if tensor in producers)
    chained: set[Vertex] = set()
    ends: set[Vertex] = set()
    for vertex in graph.vertices:
        follows = (
            vertex.pattern.is_reduction and not is_short(vertex.pattern.stage)
        ) or not chained.isdisjoint(vertex.producers.values())
        if follows and vertex not in anchored:
            (ends if vertex in operands and vertex.is_boundary else chained).add(vertex)
    return ends
