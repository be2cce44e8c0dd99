"""Cases for the gradients of the ops."""
