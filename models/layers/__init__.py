"""The layers that families share. Each takes the prefix of its tensors' names in a checkpoint."""

from precast.models.layers.attention import Attention, AttentionConfig
from precast.models.layers.basic import DecoderConfig, Linear, RMSNorm, exact_linear, linear, stacked_linears
from precast.models.layers.caches import Step
from precast.models.layers.decoder import Block, Decoder, Layer, Residual
from precast.models.layers.delta import DeltaRule, convolution
from precast.models.layers.latent import LatentAttention, LatentConfig
from precast.models.layers.mlp import ExpertsConfig, GatedMLP, MixtureOfExperts

__all__ = [
    "Attention",
    "AttentionConfig",
    "Block",
    "Decoder",
    "DecoderConfig",
    "DeltaRule",
    "ExpertsConfig",
    "GatedMLP",
    "LatentAttention",
    "LatentConfig",
    "Layer",
    "Linear",
    "MixtureOfExperts",
    "RMSNorm",
    "Residual",
    "Step",
    "convolution",
    "exact_linear",
    "linear",
    "stacked_linears",
]
