"""Writes `exports/`: one model as TFLite files and as a frozen graph. Run it there, with
Keras 2.
"""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

L, random = tf.keras.layers, np.random.default_rng(0)
images = tf.keras.Input((8, 8, 3))
x = L.Conv2D(4, 3, use_bias=False)(L.Rescaling(0.5)(images))
x = L.ReLU(6.0)(L.BatchNormalization()(x))
x = L.Add()([L.Conv2D(4, 1)(x), L.DepthwiseConv2D(3, padding="same", activation="tanh")(x)])
x = L.BatchNormalization(epsilon=0.1)(L.MaxPooling2D()(x))
x = L.Conv1D(4, 2, activation="relu")(L.Reshape((9, 4))(L.Activation("tanh")(x)))
model = tf.keras.Model(images, L.Dense(3)(L.Flatten()(x)))
for weight in model.weights:
    low = 0.5 if "variance" in weight.name else -0.5
    weight.assign(random.uniform(low, low + 1, weight.shape))
inputs = random.normal(size=(64, 8, 8, 3)).astype("float32")
np.savez("small.io.npz", x=inputs[:3], y=model(inputs[:3]))


def write(name, **options):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    for key, value in options.items():
        setattr(converter, key, value)
    with open(name, "wb") as file:
        file.write(converter.convert())


write("small.tflite")
write(
    "small.int8.tflite",
    optimizations=[tf.lite.Optimize.DEFAULT],
    representative_dataset=lambda: ([each[None]] for each in inputs),
    inference_input_type=tf.int8,
    inference_output_type=tf.int8,
)
traced = tf.function(model).get_concrete_function(tf.TensorSpec(model.input_shape))
tf.io.write_graph(convert_variables_to_constants_v2(traced).graph, ".", "small.pb", as_text=False)
model = tf.keras.Sequential([L.Input((3, 2), batch_size=1), L.SimpleRNN(2)])
write("loop.tflite")
