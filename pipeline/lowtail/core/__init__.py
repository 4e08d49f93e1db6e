"""The vocabulary that every other layer shares.

Shapes, throughout the package:

    N rows        E episodes      F state columns     A actions      H steps
    K anchors     O outcomes      D features of φ     B budgets      P (state, action) pairs

Rewards are better when higher, and `tau` is the lower tail. Costs are negated on the way in and
on the way out.
"""
