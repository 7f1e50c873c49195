"""Small networks of many families from torchvision and transformers, with seeded weights."""

from functools import partial

import torch
import torchvision.models as vision
import transformers
from torch import nn

IMAGE, FRAMES, TOKENS = (1, 3, 96, 96), (1, 20, 64), (1, 140)
VOCABULARY = 1000
_SIZES = {
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 256,
    "initializer_range": 0.06,
}
_TEXT = _SIZES | {"vocab_size": VOCABULARY, "use_cache": False}


class Picked(nn.Module):
    """A model with one input, and the one output that `pick` gets from it."""

    def __init__(self, model, pick):
        super().__init__()
        self.model, self.pick = model, pick

    def forward(self, x):
        return self.pick(self.model, x)


def _first(model, x):
    return model(x)[0]


def _logits(model, x):
    """The mask is given, since the library's own cannot be traced."""
    mask = torch.full((x.shape[1],) * 2, -1e4, device=x.device, dtype=model.dtype).triu(1)
    return model(x, attention_mask=mask[None, None]).logits


def _of_transformers(name, pick=_first, **settings):
    kind = getattr(transformers, name)
    return lambda: Picked(kind(kind.config_class(**settings)), pick)


def _convnext():
    stages = [(48, 96), (96, 192), (192, None)]
    blocks = [vision.convnext.CNBlockConfig(*stage, 2) for stage in stages]
    return vision.ConvNeXt(blocks, layer_scale=0.5, num_classes=100)


def _lraspp():
    model = vision.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=5)
    return Picked(model, lambda model, x: model(x)["out"])


def _volumes():
    first = nn.Conv3d(3, 32, 3), nn.InstanceNorm3d(32, affine=True), nn.Mish()
    second = nn.Conv3d(32, 32, 3, 2), nn.ELU(), nn.Upsample(scale_factor=1.5, mode="trilinear")
    return nn.Sequential(*first, *second, nn.Conv3d(32, 4, 1), nn.Softmax(1))


def _recurrent(kind):
    return lambda: Picked(kind(FRAMES[-1], 128, 2, batch_first=True), _first)


_DECODER = partial(_of_transformers, pick=_logits, num_key_value_heads=2, head_dim=32, **_TEXT)

MODELS = {
    **{
        name: (partial(getattr(vision, name), num_classes=100), IMAGE)
        for name in (
            *("efficientnet_b0", "regnet_y_400mf", "resnet18", "mobilenet_v3_small"),
            *("shufflenet_v2_x1_0", "squeezenet1_1"),
        )
    },
    "lraspp": (_lraspp, IMAGE),
    "convnext": (_convnext, IMAGE),
    "densenet": (partial(vision.DenseNet, 16, (4, 6, 6), 32, num_classes=100), IMAGE),
    "swin": (partial(vision.SwinTransformer, [4, 4], 48, [2, 2], [3, 6], [6, 6]), IMAGE),
    "volumes": (_volumes, (1, 3, 12, 20, 20)),
    "lstm": (_recurrent(nn.LSTM), FRAMES),
    "gru": (_recurrent(nn.GRU), FRAMES),
    "clip": (_of_transformers("CLIPVisionModel", image_size=96, patch_size=16, **_SIZES), IMAGE),
    "wav2vec2": (_of_transformers("Wav2Vec2Model", conv_dim=(64,) * 7, **_SIZES), (1, 8000)),
    "bert": (
        _of_transformers(
            "BertForSequenceClassification",
            lambda model, x: model(x).logits.softmax(-1),
            num_labels=20,
            **_TEXT,
        ),
        TOKENS,
    ),
    "t5": (
        _of_transformers("T5EncoderModel", d_model=128, d_kv=16, d_ff=256, num_layers=3),
        TOKENS,
    ),
    "mpnet": (_of_transformers("MPNetModel", **_TEXT), TOKENS),
    "deberta": (
        _of_transformers(
            "DebertaV2Model",
            relative_attention=True,
            position_buckets=64,
            pos_att_type=["p2c", "c2p"],
            **_TEXT,
        ),
        TOKENS,
    ),
    "gpt2": (_of_transformers("GPT2LMHeadModel", _logits, **_TEXT), TOKENS),
    "llama": (_DECODER("LlamaForCausalLM", attn_implementation="eager"), TOKENS),
    "gemma2": (_DECODER("Gemma2ForCausalLM", attn_implementation="eager"), TOKENS),
}
"""What makes each, and the shape of its input."""
