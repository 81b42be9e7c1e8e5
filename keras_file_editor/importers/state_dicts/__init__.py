"""Bringing a PyTorch state dict into a Keras model.

`modules.py` groups the tensors, and `places.py` describes the model's layers in the same terms.
`pairing.py` pairs the two, and `layouts.py` rearranges the weights of each pair.
"""
