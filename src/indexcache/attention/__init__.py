"""The sparse layer as functions of tensors. transformers and vLLM are adapters over it, and it imports neither."""
