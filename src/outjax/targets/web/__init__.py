"""A static web page that runs a function with onnxruntime-web."""
