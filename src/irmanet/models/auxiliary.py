"""Inception's second classifier, which feeds gradient to the middle of the network in training."""

from timm.models.inception_v3 import InceptionAux
from torch import Tensor, nn

# Where TF-Slim attaches it: the last 17x17 feature map, and that map's channels.
TAPS = {"inception_v3": ("network.Mixed_6e", 768), "inception_resnet_v2": ("network.repeat_1", 1088)}
LEAST_SIZE = 299


class AuxiliaryHead(nn.Module):
    """Both networks have this head in Slim, where it starts from random weights. timm keeps only one's."""

    def __init__(self, architecture: str, classes: int, weight: float) -> None:
        super().__init__()
        self.weight = weight
        self._layer, channels = TAPS[architecture]
        self.layers = InceptionAux(channels, classes)

    def tap(self, backbone: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
        """The backbone's embeddings, and this head's logits."""
        seen: list[Tensor] = []
        with backbone.get_submodule(self._layer).register_forward_hook(lambda *call: seen.append(call[-1])):
            embeddings = backbone(images)
        return embeddings, self.layers(seen[0])
