from irmanet.training.trainer import check_extensions

__all__ = ["check_extensions"]
