"""3×3 convolutions by Winograd's F(4×4, 3×3), which needs a quarter of the products (Lavin and Gray, arXiv:1509.09308).

torch has none for most CPUs, and the CIFAR-10 network is most of the benchmarks' time.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

_POINTS = torch.tensor([0.0, 1.0, -1.0, 2.0, -2.0], dtype=torch.float64)


def _evaluation(terms: int) -> Tensor:
    """From a polynomial's coefficients to its values at the points, and at infinity."""
    return torch.cat([torch.vander(_POINTS, terms, increasing=True), torch.eye(terms)[-1:]])


_KERNEL, _INPUT, _OUTPUT = (
    torch.kron(each.contiguous(), each.contiguous())
    for each in (_evaluation(3), _evaluation(6).inverse().T, _evaluation(4).T)
)


class WinogradConvolution(nn.Module):
    """Stands in for a padded 3×3 convolution. Small pictures keep the plain one, whose weights are fewer to read."""

    def __init__(self, plain: nn.Conv2d) -> None:
        super().__init__()
        self.plain, self._kernels = plain, torch.empty(0)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        if height < 8 or batch * height * width < 256:
            return self.plain(x)
        if not self._kernels.numel():
            weights = self.plain.weight.detach().double().flatten(2)
            self._kernels = torch.einsum("pk,oik->pio", _KERNEL, weights).float().contiguous()
        tiles = pad(x.movedim(1, -1), (0, 0, 1, 1, 1, 1)).unfold(1, 6, 4).unfold(2, 6, 4)
        values = _INPUT.float() @ tiles.permute(4, 5, 0, 1, 2, 3).reshape(36, -1)
        products = values.view(36, -1, channels) @ self._kernels
        blocks = (_OUTPUT.float() @ products.flatten(1)).view(4, 4, batch, height // 4, width // 4, -1)
        result = blocks.permute(2, 3, 0, 4, 1, 5).reshape(batch, height, width, -1)
        return result.add_(self.plain.bias).movedim(-1, 1)


def use_winograd(network: nn.Module) -> nn.Module:
    """Replace the network's wide 3×3 convolutions."""
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            is_plain = isinstance(layer, nn.Conv2d) and (layer.kernel_size, layer.stride) == ((3, 3), (1, 1))
            if is_plain and min(layer.in_channels, layer.out_channels) >= 128:
                setattr(parent, name, WinogradConvolution(layer))
    return network
