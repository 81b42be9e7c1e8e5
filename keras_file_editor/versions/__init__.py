"""From the Keras that wrote a file to another one."""
