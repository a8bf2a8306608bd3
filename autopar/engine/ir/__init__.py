"""The intermediate representation: a pure dataflow graph, and the primitives that it is made of."""
