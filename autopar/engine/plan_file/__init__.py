"""Plan files: a plan saved by the names of Parameters and ops, and loaded as sharding constraints."""
