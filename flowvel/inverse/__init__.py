"""From inflow signals to velocity: the prior, the networks and their training."""
