"""Which saved layer is which layer of the model, and the plan that follows from it."""
