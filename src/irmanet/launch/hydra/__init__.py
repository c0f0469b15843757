"""All that knows Hydra: composing configs, and standing in for Hydra's runtime.

Only ``internals`` and ``job`` depend on what Hydra does not promise to keep.
"""
