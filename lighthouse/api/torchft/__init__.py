"""A gRPC front for trainers that were written for torchft's lighthouse. Needs the extra `torchft`."""

from lighthouse.api.torchft.front import TorchftFront, torchft_front

__all__ = ["TorchftFront", "torchft_front"]
