"""The sharding search: a cost graph, solved on each candidate mesh."""
