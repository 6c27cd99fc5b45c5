"""Sparse autoencoders from SAELens, with random weights."""

import pytest
import torch


def autoencoder(width=32, features=80, kind="Standard", **settings):
    sae_lens = pytest.importorskip("sae_lens")
    config = getattr(sae_lens, f"{kind}SAEConfig")(d_in=width, d_sae=features, **settings)
    sae = getattr(sae_lens, f"{kind}SAE")(config)
    random = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in sae.parameters():
            weight.copy_(0.2 * torch.randn(weight.shape, generator=random))
    return sae
