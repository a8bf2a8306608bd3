"""The data model of SPMD: meshes, shardings, reshards, the strategies of a node, and a plan made of them."""
