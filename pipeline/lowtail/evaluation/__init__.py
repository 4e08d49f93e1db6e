"""What a policy would earn, judged on episodes that played no part in making it."""
