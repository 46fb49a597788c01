"""An ONNX runtime that compiles a model once, records its kernel launches and replays them."""
