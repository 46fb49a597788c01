"""Text generation behind onnxruntime-genai's interface: tokenising, search, and the loop on the device."""
