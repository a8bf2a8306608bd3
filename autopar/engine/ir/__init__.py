"""The graph that every stage reads and writes, and the primitives that it is made of."""
