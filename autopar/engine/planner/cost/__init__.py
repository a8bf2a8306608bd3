"""The cost model: the seconds and the bytes of a node, a reshard and a plan."""
