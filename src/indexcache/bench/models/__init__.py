"""The parts that time layers and whole models, and so need transformers."""
