"""Rep-UCB and UCB-driven CVaR learning: the offline fit and planner in a loop, with a bonus."""
