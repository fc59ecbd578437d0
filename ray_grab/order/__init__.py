"""Arrays in, permutation out: balance rules, cost shards, mixing and the epoch plan."""
