"""What a sharding is: meshes, shardings, reshards, the strategies of a node, and a plan made of them."""
