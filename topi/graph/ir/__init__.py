"""The graph IR: its nodes, and how it is traced, printed and interpreted."""
