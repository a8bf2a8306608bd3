"""Min-sum solvers for pairwise graphical models. They know nothing of tensors."""
