"""Models as users write them, with the shape of a sample (or a length of tokens) for each."""

import torch
import torch.nn.functional as F
from torch import nn

CLASSES = 3


def mlp():
    return nn.Sequential(
        nn.Linear(64, 96), nn.ReLU(inplace=True), nn.Linear(96, 80, bias=False), nn.Tanh(), nn.Linear(80, 3)
    )


def conv_batch_norm():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Softplus(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(36, 3)
    )


def batch_norm_1d():
    return nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3), nn.BatchNorm1d(3, eps=0.1))


def conv_1d():
    layers = nn.Conv1d(3, 4, 3, padding="same"), nn.ReLU(), nn.MaxPool1d(2), nn.GroupNorm(2, 4), nn.Conv1d(4, 2, 2, 2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 3))


def group_norm():
    layers = nn.Conv2d(3, 4, 3, stride=2, padding=1), nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 4, 3, groups=4)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))


class ViewAfterConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(36, 3)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv(x)), 2)
        return self.head(x.view(x.size(0), -1))


class Branches(nn.Module):
    """Patches, joined channels, upsampling, a strided shortcut and a mean over the image."""

    def __init__(self):
        super().__init__()
        self.patches, self.wide = nn.Conv2d(3, 4, 2, 2), nn.Conv2d(3, 2, 3, padding=1)
        self.norm, self.down, self.head = nn.InstanceNorm2d(6, affine=True), nn.Conv2d(6, 6, 3, 2, 1), nn.Linear(6, 3)

    def forward(self, x):
        x = torch.cat([F.interpolate(self.patches(x), scale_factor=2, mode="bilinear"), self.wide(x)], dim=1)
        x = F.elu(self.norm(x.tanh()), inplace=True)
        y = self.down(x)
        y += x[:, :, ::2, ::2]
        return self.head(y.tanh().mean((2, 3)))


class InPlace(nn.Module):
    def __init__(self, reads_input):
        super().__init__()
        self.reads_input, self.conv, self.head = reads_input, nn.Conv2d(3, 4, 3), nn.Linear(36, 3)

    def forward(self, x):
        x = self.conv(x)
        pooled = F.max_pool2d(F.relu(x, inplace=True), 2)
        return self.head((pooled + F.avg_pool2d(x, 2) if self.reads_input else pooled).flatten(1))


class Lookups(nn.Module):
    """A table for tokens, one for positions, and one that is also the output layer."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places, self.tied = nn.Embedding(11, 6, padding_idx=2), nn.Embedding(6, 6), nn.Embedding(3, 6)

    def forward(self, tokens):
        x = self.tokens(tokens.T).transpose(0, 1) + self.places(torch.arange(6, device=tokens.device))
        return F.linear((x + self.tied(tokens % 3)).tanh().mean(1), self.tied.weight)


class Shared(nn.Module):
    """Tied weights, one submodule under two names, a frozen layer and an unused one."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(64, 8).requires_grad_(False)
        self.first, self.second, self.unused = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.alias = self.first
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.alias(self.second(self.first(self.frozen(x)).tanh()).tanh()))


class Recurrent(nn.Module):
    def __init__(self, kind, hidden=5, **options):
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(11, 6), kind(6, hidden, batch_first=True, **options)
        self.head = nn.Linear(self.rnn(torch.zeros(1, 1, 6))[0].shape[-1], 3)

    def forward(self, tokens):
        return self.head(self.rnn(self.embedding(tokens))[0][:, -1])


class Transformer(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 8, padding_idx=0), nn.Linear(8, 3)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=dropout, batch_first=True)
        self.register_buffer("mask", torch.ones(6, 6, dtype=torch.bool).triu(1))

    def forward(self, tokens):
        padding = (tokens == 0) & (torch.arange(6, device=tokens.device) > 0)
        return self.head(self.layer(self.embedding(tokens), self.mask, padding).mean(1))


class Causal(nn.Module):
    """The encoder reads its mask, to see whether it is causal."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 3)
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(6, tokens.device)
        return self.head(self.encoder(self.embedding(tokens), mask).mean(1))


class BatchCentred(nn.Module):
    """Mixes the samples of a batch without any buffer to show for it, and keeps an average by assignment."""

    def __init__(self, track=False):
        super().__init__()
        self.head, self.track = nn.Linear(64, 3), track
        self.register_buffer("mean", torch.zeros(64))

    def forward(self, x):
        if self.track:
            self.mean = 0.5 * self.mean + 0.5 * x.mean(0)
        return self.head(x - x.mean(0))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 3)

    def forward(self, x):
        return self.head(x if x.mean().item() > 0 else -2 * x)


IMAGE, VECTOR, TOKENS = (3, 8, 8), (64,), 6
BATCHABLE = {
    "mlp": (mlp, VECTOR),
    "conv_batch_norm": (conv_batch_norm, IMAGE),
    "batch_norm_1d": (batch_norm_1d, VECTOR),
    "conv_1d": (conv_1d, (3, 8)),
    "group_norm": (group_norm, IMAGE),
    "view_after_conv": (ViewAfterConv, IMAGE),
    "branches": (Branches, IMAGE),
    "relu_in_place": (lambda: InPlace(reads_input=False), IMAGE),
    "reads_what_relu_overwrote": (lambda: InPlace(reads_input=True), IMAGE),
    "lookups": (Lookups, TOKENS),
    "shared": (Shared, VECTOR),
    "lstm": (lambda: Recurrent(nn.LSTM), TOKENS),
    "deep_rnn": (lambda: Recurrent(nn.RNN, num_layers=2, bidirectional=True, bias=False), 3),
    "gru": (lambda: Recurrent(nn.GRU), TOKENS),
    "transformer": (Transformer, TOKENS),
    "causal": (Causal, TOKENS),
    "batch_centred": (BatchCentred, VECTOR),
    "assigned_buffer": (lambda: BatchCentred(track=True), VECTOR),
}


def case(factory, shape, samples, seed=0):
    """A function that builds the module, always with the same weights, and samples for it."""

    def build():
        torch.manual_seed(seed + 1)
        return factory()

    torch.manual_seed(seed)
    samples = max(samples, 1)
    x = torch.randint(11, (samples, shape)) if isinstance(shape, int) else torch.randn(samples, *shape)
    return build, x, torch.randint(CLASSES, (samples,))


class Odd(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body, self.a, self.b, self.head = body, nn.Linear(64, 8), nn.Linear(64, 8), nn.Linear(8, 3)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.head(self.body(self, x).tanh())
