"""Learning the low-rank MDP, and the logging policy, from transitions."""
