"""What the worker does for JAX and PyTorch. It never imports a framework before the user does."""
