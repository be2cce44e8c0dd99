"""Layer-major passes: every sample goes through a layer under every pattern before any goes through the next.

So a layer that is streamed from disk is read once, and patterns share their work up to the first letter that differs.
"""
