"""The method-independent training loop."""
