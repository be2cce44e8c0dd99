"""Dense models keep their own forwards, and reach us through the attention and mask interfaces of transformers."""
