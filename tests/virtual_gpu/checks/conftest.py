from on_gpu import virtual_gpu

__all__ = ["virtual_gpu"]
