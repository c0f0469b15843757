"""``model=discriminant``, the method of ``experiment=best``."""
