"""Which pixels of an image each output pixel of a convolution or a pooling sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from vmfl.engine.fast.cpu.patches import output_size, pair

Pair = int | Sequence[int]  # down and across, or one number for both


@dataclass(frozen=True)
class Window:
    """A window that slides over images. Triton compiles a kernel for each, with these numbers as constants."""

    height: int = 1
    width: int = 1
    channels: int = 1
    out_height: int = 1
    out_width: int = 1
    kernel_height: int = 1
    kernel_width: int = 1
    stride_down: int = 1
    stride_across: int = 1
    padding_down: int = 0
    padding_across: int = 0
    dilation_down: int = 1
    dilation_across: int = 1
    # The image's pixels lie this far apart, with zeros between them. It is what a stride becomes on the way back.
    gap_down: int = 1
    gap_across: int = 1

    @classmethod
    def over(cls, image: Sequence[int], kernel: Pair, stride: Pair, padding: Pair, dilation: Pair) -> "Window":
        """From the settings of a PyTorch layer. `image` is its channels, height and width."""
        channels, *sides = image
        pairs = [pair(setting) for setting in (kernel, stride, padding, dilation)]
        outputs = map(output_size, sides, *pairs)
        return cls(*map(int, (*sides, channels, *outputs, *chain(*pairs))))

    @property
    def entries(self) -> int:
        """How many numbers an output pixel sees."""
        return self.kernel_height * self.kernel_width * self.channels

    @property
    def overhangs(self) -> bool:
        """Whether it may reach beyond the image's edge."""
        return bool(self.padding_down or self.padding_across or self.dilation_down < 0)

    def backward(self, channels: int) -> "Window":
        """The window through which each pixel of the image sees the outputs that it took part in."""
        return Window(
            height=self.out_height,
            width=self.out_width,
            channels=channels,
            out_height=self.height,
            out_width=self.width,
            kernel_height=self.kernel_height,
            kernel_width=self.kernel_width,
            padding_down=-self.padding_down,
            padding_across=-self.padding_across,
            dilation_down=-self.dilation_down,
            dilation_across=-self.dilation_across,
            gap_down=self.stride_down,
            gap_across=self.stride_across,
        )
