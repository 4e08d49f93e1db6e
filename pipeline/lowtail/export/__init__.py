"""A planned policy as one ONNX graph.

The graph restates `planning.policy.Ensemble.decide` on the members' own tensors, and
tests/export/test_agreement.py holds the two together. A decision's time goes mostly on starting
nodes, so the members are stacked on an axis M, padded to one size, and whatever does not depend on
the request is folded into tables.
"""
