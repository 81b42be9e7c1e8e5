"""From the graph to calls of Keras's layers and operations, on symbolic tensors."""
