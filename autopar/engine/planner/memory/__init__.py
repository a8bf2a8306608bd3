"""Planning under a memory limit: sharded state and rematerialization."""
