"""Rep-LCB on the budgeted problem, and the search for the CVaR threshold."""
