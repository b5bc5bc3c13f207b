"""Follows what a traced function reads and writes outside its arguments, so that no compilation outlives it.

`reachability` builds the graph of objects that the function can reach, out of the nodes and edges in `sources`.
During the trace, `tracking` puts stand-ins into that graph: a `proxy` for an array, a symbol for a number that has
varied, and `private_copies` if other threads run. Afterwards `side_effects` compares the graph with what it was, and
`guards` compiles it into the test that each later call makes.
"""
