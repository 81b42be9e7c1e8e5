"""The tables that the handlers of this folder are registered in.

A handler takes the arguments that its function has in its own library, with Keras's symbolic
tensors for the tensors. Lambdas, TensorFlow op layers and traced graphs all use them.
"""

from .handlers import Handlers

# By the name without `math.`, `nn.` or `linalg.`. A `v1.` in front marks TensorFlow 1's meaning.
TENSORFLOW = Handlers()
KERAS_BACKEND = Handlers()  # The `K.` functions of Keras 1 and 2.
ELEMENTWISE = Handlers()  # By the name in `keras.ops`, for what works element by element.
