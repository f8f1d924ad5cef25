"""The benchmark's models: ordinary modules for ten classes, from NCHW images of 1x28x28 or 3x32x32, or text."""

import torch
from torch import nn


def logreg() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    )


def lenet() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10),
    )  # fmt: skip


def cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(4096, 128), nn.ReLU(), nn.Linear(128, 10),
    )  # fmt: skip


def pfl_cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25),
        nn.Flatten(), nn.Linear(64 * 14 * 14, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10),
    )  # fmt: skip


def resnet18() -> nn.Module:
    import torchvision  # slow to import, and no other workload should pay for it

    return torchvision.models.resnet18(num_classes=10)


def batchnorm_cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU(), nn.AvgPool2d(2),
        nn.Flatten(), nn.Linear(32 * 7 * 7, 10),
    )  # fmt: skip


def separable_cnn() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        depthwise = nn.Conv2d(inputs, inputs, 3, stride=2, padding=1, groups=inputs)
        return nn.Sequential(depthwise, nn.Conv2d(inputs, outputs, 1), nn.GroupNorm(4, outputs), nn.SiLU())

    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), nn.SiLU(), block(16, 32), block(32, 64),
        nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(64 * 4 * 4, 10),
    )  # fmt: skip


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def deep_mlp() -> nn.Module:
    blocks = [Residual(nn.LayerNorm(96), nn.Linear(96, 192), nn.GELU(), nn.Linear(192, 96)) for _ in range(4)]
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 96), *blocks, nn.LayerNorm(96), nn.Linear(96, 10))


class PatchTransformer(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.embed = nn.Conv2d(1, width, 7, stride=7)
        self.position = nn.Parameter(torch.randn(16, width))
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.embed(x).flatten(2).transpose(1, 2) + self.position
        return self.head(self.encoder(tokens).mean(1))


def transformer() -> nn.Module:
    return PatchTransformer()


class RowReader(nn.Module):
    def __init__(self, rnn: nn.RNNBase) -> None:
        super().__init__()
        self.rnn = rnn
        self.head = nn.Linear(rnn.hidden_size, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        states, _ = self.rnn(x.squeeze(1))
        return self.head(states[:, -1])


def gru() -> nn.Module:
    return RowReader(nn.GRU(28, 64, batch_first=True))


def lstm() -> nn.Module:
    return RowReader(nn.LSTM(28, 192, batch_first=True))


class ResNet8(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            return nn.Sequential(conv, nn.GroupNorm(2, outputs), nn.ReLU(inplace=True))

        self.body = nn.Sequential(
            layer(3, 16), layer(16, 32, 2), Residual(layer(32, 32), layer(32, 32)),
            layer(32, 64, 2), Residual(layer(64, 64), layer(64, 64)),
        )  # fmt: skip
        self.head = nn.Linear(64, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(x).mean((2, 3)))


def resnet8() -> nn.Module:
    return ResNet8()


class RowWords(nn.Module):
    """Reads each row of an image as two words, by which of its pixels are bright, as a text classifier would."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(2**14, 16), nn.Linear(56 * 16, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        bits = (x.reshape(len(x), 56, 14) > 0) * 2 ** torch.arange(14, device=x.device)
        return self.head(self.words(bits.sum(-1)).flatten(1))


def embedding() -> nn.Module:
    return RowWords()


def distilbert_lora() -> nn.Module:
    """DistilBERT at its full size, with random weights that are the same in every process. It takes token ids."""
    from peft import LoraConfig, get_peft_model
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        base = DistilBertForSequenceClassification(DistilBertConfig(num_labels=10))
    return get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"]))
