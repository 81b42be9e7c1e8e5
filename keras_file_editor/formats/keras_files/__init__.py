"""The containers that Keras and TensorFlow.js save models and weights in."""
