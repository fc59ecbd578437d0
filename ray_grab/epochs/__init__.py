"""What both faces share from epoch to epoch: one leader, a member on each rank, and saved state."""
