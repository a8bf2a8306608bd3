"""Planning under a memory limit: sharded state (ZeRO, FSDP) and rematerialization."""
