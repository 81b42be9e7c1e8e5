"""From a model to source code, to an older Keras and to TensorFlow.js."""
