- id: check-models
  name: Check model files for code and NaN
  entry: keras-file-editor check --fail-on code,not_finite
  language: python
  files: \.(keras|h5|hdf5|pt|pth|pkl|safetensors|npz)$
