"""The branchless form for DuckDB, which applies the same vectorized operations to every row.

Nested CASE partitions each vector of 2,048 rows at every level, until the per-vector overhead
dominates. Here each tree is divided into a *top*, which ends at *exit* nodes, and the subtrees
below the exits. Tops are evaluated by Boolean formulas (`logic`) or, in a large ensemble, by bit
masks (`quickscorer`); subtrees by a table-driven traversal (`descent`). `planner` chooses by a cost
model, and `query` assembles the result.
"""
