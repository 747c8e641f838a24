"""The JAX backend. Only `model` may be imported where JAX is not in use."""
