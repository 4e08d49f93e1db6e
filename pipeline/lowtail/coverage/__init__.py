"""How well the logs cover what a policy does."""
