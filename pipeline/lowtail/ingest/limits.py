"""How large a log may be. Each limit is checked before the work that it guards."""

MAX_FEATURES = 4096
"""Columns of the encoded state, with list columns spread out and the history added."""

MAX_CATEGORIES = 1000
"""Different values in one text column of the state."""

MAX_ACTIONS = 512
"""Different actions, after binning; for a joint action, logged combinations."""

MAX_STEPS = 100_000
"""Steps that decide a return."""

MAX_COUNTED = 10_000
"""Different values that are counted for the message about a limit. It is above those limits."""
