"""The planner: chooses a sharding for every value, what to rematerialize, and the pipeline stages."""
